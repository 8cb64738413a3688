"""Builds what one target is sent, from the client's original bytes. `_STAGES` alone states the order of the edits."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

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
from proxy.stream.pairing import UNCHECKED, Watch
from proxy.translate.formats import Translation, translate_request
from proxy.wire.splice import Buffer, encode


class Ask(Struct):
    """A client's request, read."""

    body: bytes
    outline: Outline  # of `body`, with its lone surrogates replaced
    lone_surrogates: int
    betas: tuple[str, ...]
    scope: Scope
    lane: Lane


class Plan(Struct):
    betas: tuple[str, ...] = ()
    body: list[Buffer] = []
    kind: Literal["identical", "spliced", "translated"] = "identical"
    draft: Draft | None = None
    ruling: Ruling | None = None
    watch: Watch = UNCHECKED
    reasons: list[str] = []  # what was changed
    repairs: dict[str, int] = {}  # found, whether or not they were applied
    injected: bool = False
    translation: Translation | None = None
    faults: dict[str, Exception] = {}  # by stage


class _Job(Struct):
    ask: Ask
    table: RoutingTable
    target: Target
    refusals: Refusals
    may_inject: bool
    so_far: Message | None
    observer: Observer | None


def _advisor_policy(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    ask, target = job.ask, job.target
    refused = target.model in job.refusals.advisor_for
    ruling = advisor.apply_advisor_policy(draft, job.table, ask.scope, target.destination, ask.lane, refused=refused)
    if ruling.allowance and job.so_far is not None and draft.envelope.forced_tool == advisor_shape.NAME:
        advisor.release_tool_choice(draft)  # or the executor could never do anything else
    plan.ruling = ruling
    if ruling.trimmed:
        return (advisor.TRIMMED,)
    return (ruling.decision,) if ruling.decision and not ruling.forwards else ()


def _tool_search_policy(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    mode, settings = job.target.destination.tool_search, job.table.server
    if mode == "expand":
        return (tool_search.EXPANDED,) if tool_search.expand(draft) else ()
    plan.injected = mode == "inject" and settings.tool_search and job.may_inject and tool_search.inject(draft, settings)
    return (tool_search.INJECTED,) if plan.injected else ()


def _past_refusals(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    return () if job.refusals is NO_REFUSALS else [f"healed-{c}" for c in leave_out_refused(draft, job.refusals)]


def _repairs(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    mode, destination = job.table.server.repair, job.target.destination
    if mode == "off":
        return ()
    rules = RULES if destination.speaks_anthropic else RULES_BEFORE_TRANSLATION
    subject = draft if mode == "on" else draft.copy()
    plan.repairs = repair(subject, first_party=destination.is_first_party, rules=rules, observer=job.observer)
    if job.ask.lone_surrogates:
        plan.repairs[LONE_SURROGATE] = job.ask.lone_surrogates
    return plan.repairs if mode == "on" else ()


# Each returns the reason codes for what it changed. Repairs come last, so that they see the final `tools`.
_STAGES = (
    ("advisor", _advisor_policy),
    ("tool-search", _tool_search_policy),
    ("healing", _past_refusals),
    ("repair", _repairs),
)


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
    plan, draft = _run_stages(_Job(ask, table, target, refusals, may_inject, so_far, observer), {})
    if plan.ruling is None and ask.scope.limits_models:
        raise ApiError(500, "Seamline failed while checking the key's scope, so the request was not sent.")
    plan.draft, plan.betas, plan.watch = draft, draft.betas, _watch(plan.ruling, draft)
    destination = target.destination
    if not destination.speaks_anthropic:
        plan.translation, body = translate_request(b"".join(draft.render()), destination.name, destination.settings)
        plan.body, plan.kind = [body], "translated"
        plan.reasons += plan.translation.dropped
    elif draft.is_changed or (ask.lone_surrogates and table.server.repair == "on"):
        plan.body, plan.kind = draft.render(), "spliced"
    else:
        plan.body = [ask.body]
    return plan


def _run_stages(job: _Job, faults: dict[str, Exception]) -> tuple[Plan, Draft]:
    """A bug in a stage must not fail the request, so the work starts over without that stage."""
    plan, draft = Plan(faults=faults), Draft(job.ask.outline, job.ask.betas)
    if job.so_far is not None:
        draft.set_messages([*draft.messages, job.so_far])
    if job.target.model != draft.envelope.model:
        draft.set_member("model", encode(job.target.model))
    for name, stage in _STAGES:
        before = draft.copy() if job.observer else draft
        try:
            reasons = () if name in faults else stage(job, draft, plan)
        except ApiError:
            raise
        except Exception as error:
            return _run_stages(job, {**faults, name: error})
        if reasons:
            plan.reasons += reasons
            if job.observer and stage is not _repairs:  # which reports rule by rule
                job.observer(plan.reasons[-1], before, draft)
    return plan, draft


def _watch(ruling: Ruling | None, sent: Draft) -> Watch:
    if ruling is None or (ruling.forwards and sent.envelope.continues_thread):
        return UNCHECKED
    if ruling.forwards and ruling.is_declared:
        return Watch(True, True, pending_advisor_calls(sent) if sent.traits & m.ADVISOR else frozenset())
    return Watch(True, intercepts=ruling.allowance is not None)
