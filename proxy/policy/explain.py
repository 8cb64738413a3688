"""Says what would change in a saved request, and why. It sends nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import msgspec

from proxy.errors import ApiError
from proxy.outline import advisor_shape
from proxy.outline.draft import Draft
from proxy.outline.model import Message
from proxy.outline.read import MisfitError, read_request
from proxy.policy.plan import Ask, Plan, plan_attempt
from proxy.policy.reasons import WHY
from proxy.repairs.healing import NO_LESSONS, Refusal, diagnose
from proxy.repairs.rules import LONE_SURROGATE, RULE_NAMES, repair
from proxy.routing.choice import allowed_targets
from proxy.routing.table import UNLIMITED, RoutingTable, Target
from proxy.wire.splice import encode, items
from proxy.wire.text import decode_file, lone_surrogates, read_object

_LONGEST_STRING = 60
_LONGEST_PREVIEW = 300
_SECRET_FIELDS = ("encrypted_content", "signature", "data")


class Finding(msgspec.Struct):
    path: str
    rule: str
    why: str
    before: str
    after: str
    damage: bool  # false for a policy, such as injection


Judge = Callable[[bytes, tuple[str, ...]], tuple[int, str] | None]
"""The simulator's verdict on a body and its betas. It is passed in, because no layer below the commands imports it."""


@dataclass
class Explanation:
    planned: tuple[Ask, Plan, Target]
    findings: list[Finding]
    refusal: str | None  # what the API would say to it as it is sent
    heals: list[str]  # the causes under which that refusal would be healed

    @property
    def target(self) -> str:
        return self.planned[2].name

    @property
    def body(self) -> bytes:
        """As it would be sent."""
        return b"".join(self.planned[1].request.body)

    @property
    def is_healthy(self) -> bool:
        return self.refusal is None and not any(finding.damage for finding in self.findings)

    def report(self) -> dict[str, Any]:
        verdict = {"healthy": self.is_healthy, "refusal": self.refusal, "heals": self.heals}
        return {**verdict, "target": self.target, "findings": self.findings}


def explain(data: bytes, table: RoutingTable, betas: tuple[str, ...] | None = None, *, judge: Judge) -> Explanation:
    """With no `betas`, the client is taken to have sent those that it needs: a saved body does not show them."""
    try:
        body = decode_file(data).encode()
        outline, replaced = read_request(body)
    except UnicodeError:
        raise ApiError(400, "This is not a Messages request: it is not UTF-8 or UTF-16 text.") from None
    except (MisfitError, ApiError) as error:
        raise ApiError(400, f"This is not a Messages request: {str(error).rstrip('.')}.") from None
    route = table.resolve(outline.envelope.model)
    target = allowed_targets(route, UNLIMITED, outline)[0]
    original = Draft(outline)
    findings = [_surrogate_finding(body, position, original) for position in lone_surrogates(body)]

    def observe(rule: str, before: Draft, after: Draft) -> None:
        for path, old, new in _differences(original, before, after):
            findings.append(Finding(path, rule, WHY.get(rule, ""), _preview(old), _preview(new), rule in RULE_NAMES))

    ask = Ask(body, outline, replaced, (advisor_shape.BETA,) if betas is None else betas, UNLIMITED, route.lane)
    if table.server.repair != "on":
        server = msgspec.structs.replace(table.server, repair="on")
        table = RoutingTable(msgspec.structs.replace(table.config, server=server))
    plan = plan_attempt(ask, table, target, observer=observe)
    if plan.faults:
        raise next(iter(plan.faults.values()))
    refusal = _refusal(plan.draft.copy(), target, judge)
    if refusal is None:
        return Explanation((ask, plan, target), findings, None, [])
    heals = diagnose(refusal, target.provider.heals, injected=False)
    return Explanation((ask, plan, target), findings, refusal.message, list(heals))


def _refusal(sent: Draft, target: Target, judge: Judge) -> Refusal | None:
    """The judge knows the Messages API alone, so it is not shown what a gateway may well take."""
    if sent.is_translated:
        return None
    is_strict = target.provider.capabilities.is_strict
    if not is_strict:
        repair(sent, first_party=True)
    sent.set_member("model", encode(target.model))
    verdict = judge(b"".join(sent.render()), sent.betas)
    is_unknown_model = verdict is not None and verdict[0] == 404
    if verdict is None or (is_unknown_model and (not is_strict or "claude" in target.model)):
        return None
    return Refusal(*verdict, "", sent, NO_LESSONS)


def _surrogate_finding(body: bytes, position: int, draft: Draft) -> Finding:
    spans = [(f"messages.{message.origin}", message.start, message.end) for message in draft.messages]
    spans += [(member.key, member.key_start, member.end) for member in draft.outline.members.values()]
    path = next(path for path, start, end in spans if start <= position < end)
    return Finding(path, LONE_SURROGATE, WHY[LONE_SURROGATE], body[position : position + 6].decode(), r"\ufffd", True)


def _differences(original: Draft, before: Draft, after: Draft) -> list[tuple[str, list[bytes], list[bytes]]]:
    """Paths count as in the client's request, whatever earlier mends have moved."""
    found = []
    if before.betas != after.betas:
        found.append(("anthropic-beta", [",".join(before.betas).encode()], [",".join(after.betas).encode()]))
    for key in original.outline.members.keys() - {"messages"} | {"tools"}:
        old, new = before.member(key), after.member(key)
        if old.startswith(b"[") and new.startswith(b"["):
            found += [(f"{key}.{index}", gone, come) for index, gone, come in _changes(items(old), items(new))]
        elif old != new:
            found.append((key, [old] if old else [], [new] if new else []))
    found.sort()
    ids = ([id(message) for message in draft.messages] for draft in (before, after))
    for _, old_start, old_end, new_start, new_end in _changed_ranges(*ids):
        olds, news = before.messages[old_start:old_end], after.messages[new_start:new_end]
        found += _message_differences(original, olds or before.messages[max(old_start - 1, 0) : old_start], olds, news)
    return found


def _message_differences(
    original: Draft, nearby: list[Message], olds: list[Message], news: list[Message]
) -> list[tuple[str, list[bytes], list[bytes]]]:
    def blocks(messages: list[Message]) -> list[tuple[Message, bytes]]:
        return [(m, raw) for m in messages for raw in [b.raw for b in original.open(m)] or [original.raw(m)]]

    old_blocks = blocks(olds)
    changes = _changes([raw for _, raw in old_blocks], [raw for _, raw in blocks(news)])
    if not changes:  # the same blocks in other messages
        changes = [(0, list(map(original.raw, olds)), list(map(original.raw, news)))]
    found = []
    for index, old, new in changes:
        message, raw = (
            old_blocks[min(index, len(old_blocks) - 1)] if old_blocks else (nearby[0] if nearby else None, b"")
        )
        path = "messages"
        if message is not None and message.origin >= 0:
            raws = [block.raw for block in original.open(original.messages[message.origin])]
            path += f".{message.origin}" + (f".content.{raws.index(raw)}" if raw in raws else "")
        found.append((path, old, new))
    return found


def _changed_ranges(old: list[Any], new: list[Any]) -> list[tuple[str, int, int, int, int]]:
    return [code for code in SequenceMatcher(None, old, new, autojunk=False).get_opcodes() if code[0] != "equal"]


def _changes(old: list[bytes], new: list[bytes]) -> list[tuple[int, list[bytes], list[bytes]]]:
    return [(start, old[start:end], new[first:last]) for _, start, end, first, last in _changed_ranges(old, new)]


def _preview(raws: list[bytes]) -> str:
    values = [read_object(raw) or raw.decode() for raw in raws[:3]]
    text = ", ".join(
        value if isinstance(value, str) else msgspec.json.encode(_abridged(value)).decode() for value in values
    )
    text = text if len(text) <= _LONGEST_PREVIEW else text[:_LONGEST_PREVIEW] + "..."
    return text + (f" and {len(raws) - 3} more" if len(raws) > 3 else "")


def _abridged(value: Any) -> Any:
    if isinstance(value, dict):
        hidden = (*_SECRET_FIELDS, "input_schema", "description")
        return {key: "..." if key in hidden and item else _abridged(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_abridged, value))
    return value[:_LONGEST_STRING] + "..." if isinstance(value, str) and len(value) > _LONGEST_STRING else value
