"""Translates the messages one at a time, and keeps each result on its message for the conversation's later turns.

No single call is then long enough to hold up other threads, and the request is never decoded whole.
"""

from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import Any

import msgspec
from msgspec import Struct

from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Message
from proxy.messages.stream.message import Json
from proxy.messages.wire.splice import encode
from proxy.routing.translate.parts import Turn
from proxy.routing.translate.quirks import Dialect

TurnWriter = Callable[[Turn], list[Json]]

_SUMMARY = "A summary of the conversation so far:\n\n"
_PIECE_BYTES = 400  # what a piece weighs apart from its data


class _WireMessage(Struct, gc=False):
    content: Any
    output_config: Any = None
    clear_at: Any = None


_decode_message = msgspec.json.Decoder(_WireMessage).decode


class Notes(Struct, gc=False):
    """Facts that only a few messages have, kept apart so that the usual piece stays small."""

    long_names: dict[str, str]
    effort: str
    restarts: bool  # it holds a compaction
    expires: bool  # The message is dropped once the user has spoken again.


class Piece(Struct, gc=False):
    """A translated message or turn. A later turn reuses it if its first three fields still match."""

    dialect: Dialect
    orphans: tuple[str, ...]  # ids that it answers, though no such call is waiting
    carried_in: bool
    carried_out: bool
    is_empty: bool  # The turns on either side of an empty piece may merge.
    data: bytes  # items of a JSON array, each after a comma
    calls: tuple[str, ...]
    dropped: dict[str, None]
    notes: Notes | None


class History:
    """The messages that the Messages API would show the model, translated."""

    def __init__(self, draft: Draft, dialect: Dialect, write: TurnWriter) -> None:
        self._draft, self._dialect, self._write = draft, dialect, write
        self.long_names: dict[str, str] = {}
        self.efforts: list[str] = []  # set by messages along the way
        self._restart()
        self._read()
        pieces = [turn[0][1] if len(turn) == 1 else self._merge(turn) for turn in self._turns]
        self.data = [piece.data for piece in pieces if piece.data]

    def _restart(self) -> None:
        self._turns: list[list[tuple[Message, Piece]]] = []
        self._waiting: set[str] = set()
        self.dropped: dict[str, None] = {}

    def _read(self) -> None:
        messages, dialect = self._draft.messages, self._dialect
        last_user = next((n for n in reversed(range(len(messages))) if messages[n].role == "user"), -1)
        carried, role = False, ""
        for index, message in enumerate(messages):
            answers = message.answers
            orphans = tuple(filterfalse(self._waiting.__contains__, answers)) if answers else ()
            piece: Piece | None = message.memo if message.raw is None else None
            if piece is None or piece.dialect is not dialect or piece.orphans != orphans or piece.carried_in != carried:
                piece = message.memo = self._translate([(message, orphans)], carried)
            if piece.notes is not None and not self._note(piece.notes, is_past=index < last_user):
                continue
            if piece.dropped:
                self.dropped |= piece.dropped
            if answers:
                self._waiting.difference_update(answers)
            if piece.calls:
                self._waiting.update(piece.calls)
            if piece.is_empty:
                continue
            if message.role == role and self._turns:
                self._turns[-1].append((message, piece))
            else:
                self._turns.append([(message, piece)])
            carried, role = piece.carried_out, message.role

    def _note(self, notes: Notes, *, is_past: bool) -> bool:
        """Whether the message is shown."""
        if notes.effort:
            self.efforts.append(notes.effort)
        if notes.expires and is_past:
            return False
        if notes.restarts:
            self._restart()
        self.long_names |= notes.long_names
        return True

    def _merge(self, turn: list[tuple[Message, Piece]]) -> Piece:
        """Translate neighbours of one role as one turn. They are rare, so the result is not kept."""
        return self._translate([(message, piece.orphans) for message, piece in turn], turn[0][1].carried_in)

    def _translate(self, messages: Sequence[tuple[Message, tuple[str, ...]]], carried: bool) -> Piece:
        turn = Turn(messages[0][0].role, self._dialect, carried)
        for message, orphans in messages:
            source = _decode_message(self._draft.raw(message))
            turn.waiting.update(set(message.answers).difference(orphans) if orphans else message.answers)
            turn.add(source.content, message.blocks)
        items: list[Json] = []
        # A summary goes as the user's words, since some hosts refuse a conversation that the assistant opens.
        if turn.summary:
            opening = Turn("user", self._dialect, False)
            opening.parts.append(_SUMMARY + turn.summary)
            items, turn.carried = self._write(opening), False
        if turn.parts:
            items += self._write(turn)
        data = b"," + memoryview(encode(items))[1:-1] if items else b""
        is_empty, calls, notes = not turn.parts and not turn.summary, tuple(turn.waiting), _notes(turn, source)
        return Piece(self._dialect, orphans, carried, turn.carried, is_empty, data, calls, turn.dropped, notes)


def kept_bytes(messages: Sequence[Message]) -> int:
    return sum([len(message.memo.data) + _PIECE_BYTES for message in messages if message.memo is not None])


def _notes(turn: Turn, source: _WireMessage) -> Notes | None:
    effort = (source.output_config and source.output_config.get("effort")) or ""
    expires = source.clear_at == "next_user_message"
    if turn.long_names or effort or turn.summary or expires:
        return Notes(turn.long_names, effort, bool(turn.summary), expires)
    return None
