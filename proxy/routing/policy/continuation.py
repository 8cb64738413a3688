"""What a turn's next leg adds to the request: the answer so far, its container and its resumption token."""

from msgspec.structs import replace

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_message
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Place
from proxy.messages.repairs.removal import remove_blocks
from proxy.messages.repairs.server_pairs import server_pairs
from proxy.messages.stream.message import Json, as_object
from proxy.messages.wire.splice import edit_object, encode


def append_answer(draft: Draft, so_far: Json) -> None:
    token = as_object(as_object(so_far.get("stop_details")).get("resumption")).get("token")
    raw = encode({"role": "assistant", "content": so_far["content"]})
    messages, answer = draft.messages, replace(read_message(raw), raw=raw)
    if token and messages and messages[-1].role == "assistant":  # a token wants all the blocks in the last message
        *messages, last = messages
        answer = draft.rebuild(last, [*draft.open(last), *draft.open(answer)])
    draft.set_messages([*messages, answer])
    if draft.member("fallback_credit_token"):  # The token holds only for the body that was first refused.
        draft.set_member("fallback_credit_token", None)
    if token or draft.resumes:  # the client's own token is spent
        _set_field(draft, "resumption", b'{"type":"enabled"}', token=encode(token) if token else None)
        draft.resumes = bool(token)
    if container := as_object(so_far.get("container")).get("id"):
        if draft.member("container").startswith(b"{"):
            _set_field(draft, "container", b"{}", id=encode(container))
        else:
            draft.set_member("container", encode(container))
    if answer.traits & m.FALLBACK and not draft.keeps_fallen_calls:
        remove_blocks(draft, _before_fallback(draft))


def _set_field(draft: Draft, key: str, default: bytes, **changes: bytes | None) -> None:
    member = draft.member(key)
    draft.set_member(key, edit_object(member if member.startswith(b"{") else default, **changes))


def _before_fallback(draft: Draft) -> list[Place]:
    """The blocks left unfinished by the model that gave the turn up. Its text and whole server pairs stay."""
    messages = draft.messages
    start = max((index + 1 for index, message in enumerate(messages) if message.role != "assistant"), default=0)
    end = max(place for place, _ in draft.find(m.FALLBACK))
    places = [pair.call for pair in server_pairs(messages) if pair.call and pair.result is None]
    places += [
        (index, number)
        for index in range(start, len(messages))
        for number, block in enumerate(messages[index].blocks)
        if block.traits & (m.THINKING | m.CALL) or block.type == "connector_text"
    ]
    return [place for place in places if (start, 0) <= place < end]
