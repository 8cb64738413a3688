"""Translates the messages one at a time, and keeps each result on its message for the conversation's later turns.

No single call is then long enough to hold up other threads, and the request is never decoded whole.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import msgspec
from msgspec import Struct

from proxy.outline.draft import Draft
from proxy.outline.model import Message
from proxy.stream.message import Json
from proxy.translate.parts import Document, Image, Turn
from proxy.translate.quirks import Dialect
from proxy.wire.splice import encode

TurnWriter = Callable[[Turn], list[Json]]

_SUMMARY = "A summary of the conversation so far:\n\n"
_PIECE_BYTES = 300  # what a piece weighs apart from its data


class Notes(Struct, gc=False):
    """What only a few messages have."""

    dropped: tuple[str, ...]
    long_names: dict[str, str]
    file_sizes: tuple[int, ...]
    effort: str
    restarts: bool  # it holds a compaction
    expires: bool  # once the user has spoken again


class Piece(Struct, gc=False):
    """A translated message or turn. It never changes, and holds wherever its first three fields do."""

    dialect: Dialect
    orphans: tuple[str, ...]  # ids that it answers, though no such call is waiting
    carried_in: bool
    carried_out: bool
    is_empty: bool  # so its neighbours meet
    data: bytes  # items of a JSON array, each after a comma
    calls: tuple[str, ...]
    notes: Notes | None


class History:
    def __init__(self, draft: Draft, dialect: Dialect, write: TurnWriter) -> None:
        self._draft, self._dialect, self._write = draft, dialect, write
        self.long_names: dict[str, str] = {}
        self.efforts: list[str] = []  # set by messages along the way
        self.dropped: dict[str, None] = {}
        self.file_sizes: list[int] = []
        self.data = list(self._turns(self._shown()))

    def _shown(self) -> list[tuple[Message, Piece]]:
        """The messages that the Messages API would show the model."""
        messages, dialect = self._draft.messages, self._dialect
        last_user = next((n for n in reversed(range(len(messages))) if messages[n].role == "user"), -1)
        shown: list[tuple[Message, Piece]] = []
        waiting: set[str] = set()
        carried = False
        for index, message in enumerate(messages):
            answers = message.answers
            orphans = () if waiting.issuperset(answers) else tuple(id_ for id_ in answers if id_ not in waiting)
            piece: Piece | None = message.memo if message.raw is None else None
            if piece is None or piece.dialect is not dialect or piece.orphans != orphans or piece.carried_in != carried:
                piece = message.memo = self._translate([(message, orphans)], carried)
            if (notes := piece.notes) is not None:
                if notes.effort:
                    self.efforts.append(notes.effort)
                if notes.expires and index < last_user:
                    continue
                if notes.restarts:
                    shown, waiting, self.dropped, self.file_sizes = [], set(), {}, []
                self.dropped.update(dict.fromkeys(notes.dropped))
                self.long_names.update(notes.long_names)
                self.file_sizes += notes.file_sizes
            if not piece.is_empty:
                waiting.difference_update(answers)
                waiting.update(piece.calls)
                carried = piece.carried_out
                shown.append((message, piece))
        return shown

    def _turns(self, shown: list[tuple[Message, Piece]]) -> Iterator[bytes]:
        for _, group in groupby(shown, lambda pair: pair[0].role):
            turn = list(group)
            piece = turn[0][1]
            if len(turn) > 1:  # rare enough to be translated again each time
                piece = self._translate([(message, alone.orphans) for message, alone in turn], piece.carried_in)
            if piece.data:
                yield piece.data

    def _translate(self, messages: Sequence[tuple[Message, tuple[str, ...]]], carried: bool) -> Piece:
        turn = Turn(messages[0][0].role, self._dialect, carried)
        for message, orphans in messages:
            source = msgspec.json.decode(self._draft.raw(message))
            turn.waiting |= set(message.answers).difference(orphans)
            turn.add(source["content"], message.blocks)
        items: list[Json] = []
        if turn.summary:  # as the user's words, since some hosts refuse a conversation that the assistant opens
            opening = Turn("user", self._dialect, False)
            opening.parts.append(_SUMMARY + turn.summary)
            items, turn.carried = self._write(opening), False
        if turn.parts:
            items += self._write(turn)
        data = b"," + memoryview(encode(items))[1:-1] if items else b""
        is_empty = not turn.parts and not turn.summary
        calls = tuple(turn.waiting)
        return Piece(self._dialect, orphans, carried, turn.carried, is_empty, data, calls, _notes(turn, source))


def kept_bytes(messages: Sequence[Message]) -> int:
    return sum([len(message.memo.data) + _PIECE_BYTES for message in messages if message.memo is not None])


def _notes(turn: Turn, source: Json) -> Notes | None:
    sizes = tuple(len(p.url) for p in turn.parts if isinstance(p, Image | Document) and p.url.startswith("data:"))
    effort = (source.get("output_config") or {}).get("effort") or ""
    expires = source.get("clear_at") == "next_user_message"
    if turn.dropped or turn.long_names or sizes or effort or turn.summary or expires:
        return Notes(tuple(turn.dropped), turn.long_names, sizes, effort, bool(turn.summary), expires)
    return None
