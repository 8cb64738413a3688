"""Says what would change in a saved request, and why. It sends nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy.config.clouds import endpoint_of
from proxy.messages.errors import ApiError
from proxy.messages.outline import advisor_shape
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.read import MisfitError, read_request
from proxy.messages.reasons import WHY
from proxy.messages.repairs.healing import NO_LESSONS, Refusal, diagnose
from proxy.messages.repairs.rules import LONE_SURROGATE, RULE_NAMES, repair
from proxy.messages.wire.splice import encode
from proxy.messages.wire.text import decode_file, lone_surrogates
from proxy.routing.choice import allowed_targets
from proxy.routing.policy import markers
from proxy.routing.policy.differences import differences, preview
from proxy.routing.policy.plan import Ask, Plan, plan_attempt
from proxy.routing.table import UNLIMITED, RoutingTable, Target


class Finding(msgspec.Struct):
    path: str
    rule: str
    why: str
    before: str
    after: str
    damage: bool  # false for a policy, such as injection


Judge = Callable[[bytes, tuple[str, ...], bool], tuple[int, str] | None]
"""The simulator's verdict on a body, given its betas and whether it is translated.

The caller passes it in, because this layer may not import the simulator.
"""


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
        """The request as it would be sent."""
        return b"".join(self.planned[1].request.body)

    @property
    def is_healthy(self) -> bool:
        return self.refusal is None and not any(finding.damage for finding in self.findings)

    def report(self) -> dict[str, Any]:
        verdict = {"healthy": self.is_healthy, "refusal": self.refusal, "heals": self.heals}
        return {**verdict, "target": self.target, "findings": self.findings}


def explain(data: bytes, table: RoutingTable, betas: tuple[str, ...] | None = None, *, judge: Judge) -> Explanation:
    """Plan a saved request. It shows no betas, so with none given the client is taken to have sent all it needs."""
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
        for path, old, new in differences(original, before, after):
            findings.append(Finding(path, rule, WHY.get(rule, ""), preview(old), preview(new), rule in RULE_NAMES))

    ask = Ask(body, outline, replaced, (advisor_shape.BETA,) if betas is None else betas, UNLIMITED, route.lane)
    if table.config.cache.add_markers == "on" and markers.is_unmarked(outline):
        ask.repeats = markers.Repeats()  # A saved request shows nothing of what came before it.
    if table.server.repair != "on":
        server = msgspec.structs.replace(table.server, repair="on")
        table = RoutingTable(msgspec.structs.replace(table.config, server=server))
    plan = plan_attempt(ask, table, target, observer=observe)
    if plan.faults:
        raise next(iter(plan.faults.values()))
    refusal = _refusal(plan, target, judge)
    if refusal is None:
        return Explanation((ask, plan, target), findings, None, [])
    heals = diagnose(refusal, target.provider.heals, injected=False)
    return Explanation((ask, plan, target), findings, refusal.message, list(heals))


def _refusal(plan: Plan, target: Target, judge: Judge) -> Refusal | None:
    """The judge is as strict as Anthropic, so it is not shown what a gateway may well take."""
    sent = plan.draft.copy()
    if sent.is_translated:
        verdict = judge(b"".join(plan.request.body), (), True)
        return Refusal(*verdict, "", sent, NO_LESSONS) if verdict else None
    is_strict = target.provider.capabilities.is_strict
    if not is_strict:
        repair(sent, first_party=True)
    sent.set_member("model", encode(target.model))
    verdict = judge(b"".join(sent.render()), sent.betas, False)
    settings = target.provider.settings
    has_own_names = not is_strict or endpoint_of(settings) is not None or target.model in (settings.models or ())
    if verdict is None or (verdict[0] == 404 and (has_own_names or "claude" in target.model)):
        return None
    return Refusal(*verdict, "", sent, NO_LESSONS)


def _surrogate_finding(body: bytes, position: int, draft: Draft) -> Finding:
    spans = [(f"messages.{message.origin}", message.start, message.end) for message in draft.messages]
    spans += [(member.key, member.key_start, member.end) for member in draft.outline.members.values()]
    path = next(path for path, start, end in spans if start <= position < end)
    return Finding(path, LONE_SURROGATE, WHY[LONE_SURROGATE], body[position : position + 6].decode(), r"\ufffd", True)
