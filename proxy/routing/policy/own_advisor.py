"""The proxy's own Advisor, as the executor sees it: a plain function, and function calls in the history.

The client holds each consultation as an ordinary Advisor pair. Resuming a turn and replaying it later both go through
`unfold_consultations`, so they send the same bytes with nothing stored.
"""

from dataclasses import dataclass

import msgspec

from proxy.config.schema import Advisor
from proxy.messages import signatures
from proxy.messages.outline import advisor_shape
from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft, new_block, new_message, with_marker_of
from proxy.messages.outline.model import Block, Message, Tool
from proxy.messages.wire.splice import encode, field

# This is part of the cached prefix of users' conversations: rewording it costs each of them its cache and thinking.
FUNCTION = encode(
    {
        "name": advisor_shape.NAME,
        "description": (
            "Consult a stronger model that has read this whole conversation. It takes no input and returns advice. "
            "Call it before you commit to an approach, when you are stuck, and before you declare hard work done."
        ),
        "input_schema": {"type": "object", "properties": {}},
    }
)


@dataclass(frozen=True, slots=True)
class Allowance:
    uses_left: int  # in this turn; below zero once calls have been turned away
    max_tokens: int
    declared_max_tokens: int | None
    caching: str


def allowance(draft: Draft, declaration: Tool, settings: Advisor) -> Allowance | None:
    """What the turn may still ask of the Advisor; `None` if the client has withdrawn the tool."""
    changes = [block for _, block in draft.find(m.REFERENCES | m.DEFINITION) if block.name == declaration.name]
    if changes and changes[-1].type == "tool_removal":
        return None
    used = 0
    for message in reversed(draft.messages):
        if message.role == "user" and message.traits & m.CONTENT:
            break
        used += sum(1 for block in message.blocks if block.type == advisor_shape.RESULT_TYPE)
    most = settings.max_uses if declaration.max_uses is None else min(settings.max_uses, declaration.max_uses)
    return Allowance(
        most - used, declaration.max_tokens or settings.max_tokens, declaration.max_tokens, declaration.caching
    )


def unfold_consultations(draft: Draft) -> None:
    """Turn each Advisor result still in the draft, its call already removed, into a function call and its result."""
    if not draft.traits & m.ADVISOR:
        return
    messages: list[Message] = []
    results: list[Block] = []
    for message in draft.messages:
        if message.role == "assistant" and message.traits & m.ADVISOR:
            messages += _unfold(draft, message, results)
            continue
        if results and message.role == "user":
            message = draft.rebuild(message, [*results, *draft.open(message)])
            results.clear()
        elif results and message.role != "assistant":
            messages.append(new_message("user", results))
            results.clear()
        messages.append(message)
    draft.set_messages([*messages, new_message("user", results)] if results else messages)


def _unfold(draft: Draft, message: Message, results: list[Block]) -> list[Message]:
    """Unfold one message's consultations. Results that belong with the next user turn are left in `results`."""
    messages: list[Message] = []
    leg: list[Block] = []
    for block in draft.open(message):
        if not block.traits & m.ADVISOR:
            leg.append(block)
            continue
        call_id = signatures.executor_id(block.id)
        leg.append(new_block({"type": "tool_use", "id": call_id, "name": advisor_shape.NAME, "input": {}}))
        results.append(with_marker_of(block, _function_result(call_id, block)))
        if signatures.resumes_after(block.id):
            messages += new_message("assistant", leg), new_message("user", results)
            leg = []
            results.clear()
    return [*messages, new_message("assistant", leg)] if leg else messages


def _function_result(call_id: str, advice: Block) -> Block:
    content = field(advice.raw, "content")
    result = {"type": "tool_result", "tool_use_id": call_id}
    if advice.name == "advisor_result":
        return new_block(result | {"content": msgspec.json.decode(field(content, "text"))})
    code = msgspec.json.decode(field(content, "error_code") or b'"unavailable"')
    return new_block({**result, "content": f"The advisor gave no advice ({code}). Go on without it.", "is_error": True})
