"""Builds what one target is sent, from the client's original bytes.

The order of the stages is stated here and nowhere else:

1. the Advisor policy;
2. the tool-search policy;
3. whatever this upstream has refused before;
4. the repairs, last, so that they see the final `tools`;
5. the splice, or the translation.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from proxy.errors import ApiError
from proxy.outline import advisor_shape
from proxy.outline import model as m
from proxy.outline.draft import Draft
from proxy.outline.model import Message, Outline
from proxy.policy import advisor, tool_search
from proxy.policy.advisor import Ruling
from proxy.repairs.healing import NO_REFUSALS, Refusals, leave_out_refused
from proxy.repairs.rules import LONE_SURROGATE, RULES, RULES_BEFORE_TRANSLATION, Observer, repair
from proxy.repairs.server_pairs import pending_advisor_calls
from proxy.routing.table import Lane, RoutingTable, Scope, Target
from proxy.stream.pairing import Watch
from proxy.translate.formats import Translation, translate_request
from proxy.wire.splice import Buffer, encode


@dataclass(slots=True)
class Ask:
    """A client's request, read."""

    body: bytes
    outline: Outline  # of `body`, with its lone surrogates replaced
    lone_surrogates: int
    betas: tuple[str, ...]
    scope: Scope
    lane: Lane


@dataclass(slots=True)
class Plan:
    betas: tuple[str, ...]
    body: list[Buffer] = field(default_factory=list)
    kind: Literal["identical", "spliced", "translated"] = "identical"
    draft: Draft | None = None
    ruling: Ruling | None = None
    watch: Watch = field(default_factory=Watch)
    reasons: list[str] = field(default_factory=list)  # what was changed
    repairs: dict[str, int] = field(default_factory=dict)  # found, whether or not they were applied
    injected: bool = False
    translation: Translation | None = None
    faults: list[tuple[str, Exception]] = field(default_factory=list)


def plan_attempt(
    ask: Ask,
    table: RoutingTable,
    target: Target,
    *,
    refusals: Refusals = NO_REFUSALS,
    may_inject: bool = True,
    so_far: Message | None = None,
    observer: Observer | None = None,
) -> Plan:
    """`so_far` is the assistant's content in a turn that is being continued."""
    settings, destination = table.server, target.destination
    plan = Plan(ask.betas)
    draft = Draft(ask.outline, ask.betas)
    if so_far is not None:
        draft.set_messages([*draft.messages, so_far])
    if target.model != draft.envelope.model:
        draft.set_member("model", encode(target.model))

    def advisor_stage(draft: Draft) -> list[str]:
        refused = target.model in refusals.advisor_for
        ruling = plan.ruling = advisor.apply_advisor_policy(
            draft, table, ask.scope, destination, ask.lane, refused=refused
        )
        if ruling.allowance and so_far is not None and draft.envelope.forced_tool == advisor_shape.NAME:
            advisor.release_tool_choice(draft)  # or the executor could never do anything else
        if ruling.trimmed:
            return [advisor.TRIMMED]
        return [ruling.decision] if ruling.decision and not ruling.forwards else []

    def tool_search_stage(draft: Draft) -> list[str]:
        if destination.tool_search == "expand":
            return [tool_search.EXPANDED] if tool_search.expand(draft) else []
        if destination.tool_search == "inject" and settings.tool_search and may_inject:
            plan.injected = tool_search.inject(draft, settings)
        return [tool_search.INJECTED] if plan.injected else []

    def healing_stage(draft: Draft) -> list[str]:
        return [f"healed-{cause}" for cause in leave_out_refused(draft, refusals)]

    def repair_stage(draft: Draft) -> list[str]:
        rules = RULES if destination.speaks_anthropic else RULES_BEFORE_TRANSLATION
        subject = draft if settings.repair == "on" else draft.copy()
        plan.repairs = repair(subject, first_party=destination.is_first_party, rules=rules, observer=observer)
        if ask.lone_surrogates:
            plan.repairs[LONE_SURROGATE] = ask.lone_surrogates
        return list(plan.repairs) if subject is draft else []

    draft = _run(plan, "advisor", advisor_stage, draft, observer)
    if plan.ruling is None and ask.scope.limits_models:
        raise ApiError(500, "Seamline failed while checking the key's scope, so the request was not sent.")
    draft = _run(plan, "tool-search", tool_search_stage, draft, observer)
    if refusals is not NO_REFUSALS:
        draft = _run(plan, "healing", healing_stage, draft, observer)
    if settings.repair != "off":
        draft = _run(plan, "repair", repair_stage, draft, None)

    plan.draft, plan.betas, plan.watch = draft, draft.betas, _watch(plan.ruling, draft)
    plan.body = draft.render() if draft.is_changed or settings.repair == "on" else [ask.body]
    if not destination.speaks_anthropic:
        plan.translation, body = translate_request(b"".join(draft.render()), destination.name, destination.settings)
        plan.body, plan.kind = [body], "translated"
        plan.reasons += plan.translation.dropped
    elif plan.body[0] is not ask.body:
        plan.kind = "spliced"
    return plan


def _run(plan: Plan, name: str, stage: Callable[[Draft], list[str]], draft: Draft, observer: Observer | None) -> Draft:
    """A bug in a stage must not fail the request, so each works on a copy that can be thrown away."""
    edited = draft.copy()
    try:
        reasons = stage(edited)
    except ApiError:
        raise
    except Exception as error:
        plan.faults.append((name, error))
        return draft
    plan.reasons += reasons
    if observer and reasons:
        observer(reasons[0], draft, edited.copy())
    return edited


def _watch(ruling: Ruling | None, sent: Draft) -> Watch:
    if ruling is None or (ruling.forwards and sent.envelope.continues_thread):
        return Watch()
    if ruling.forwards and ruling.is_declared:
        return Watch(True, True, pending_advisor_calls(sent) if sent.traits & m.ADVISOR else frozenset())
    return Watch(True, intercepts=ruling.allowance is not None)
