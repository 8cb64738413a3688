"""Builds what one target is sent, from the client's original bytes. This file alone states the order of the edits."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from proxy.messages.caching import USUAL_LIFETIME, Sending
from proxy.messages.errors import ApiError
from proxy.messages.outline import advisor_shape
from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Outline
from proxy.messages.reasons import ADVISOR_TRIMMED, MARKERS_ADDED, SEARCH_EXPANDED, SEARCH_INJECTED
from proxy.messages.repairs import healing
from proxy.messages.repairs.healing import NO_LESSONS, Lessons
from proxy.messages.repairs.rules import LONE_SURROGATE, RULES, RULES_BEFORE_TRANSLATION, WAKES_ANY, Observer, repair
from proxy.messages.repairs.server_pairs import pending_advisor_calls
from proxy.messages.stream.message import Json
from proxy.messages.stream.pairing import UNCHECKED, Watch
from proxy.messages.wire.splice import encode
from proxy.routing.policy import advisor, markers, tool_search
from proxy.routing.policy.advisor import Ruling
from proxy.routing.policy.continuation import append_answer
from proxy.routing.policy.precedent import DECIDING_TRAITS, Precedent, can_stand
from proxy.routing.providers import bridge
from proxy.routing.providers.base import Order, Outbound
from proxy.routing.table import Lane, RoutingTable, Scope, Target


class Ask(Struct):
    """A client's request, once it has been read and outlined."""

    body: bytes
    outline: Outline  # of `body`, with its lone surrogates replaced
    lone_surrogates: int
    betas: tuple[str, ...]
    scope: Scope
    lane: Lane
    counts_tokens: bool = False
    query: str = ""  # with its question mark
    may_inject: bool = True  # neither the key nor the client has declined tool search
    user_agent: bytes = b""
    user_profile: bytes = b""  # the `anthropic-user-profile-id` header
    precedent: Precedent | None = None  # of an earlier request with the very same tools
    repeats: markers.Repeats | None = None  # only if it has no cache marker, and is to be given some


class Plan(Struct):
    draft: Draft
    request: Outbound  # filled in last
    ruling: Ruling | None = None
    watch: Watch = UNCHECKED
    reasons: list[str] = []  # what was changed
    repairs: dict[str, int] = {}  # found, whether or not they were applied
    injected: bool = False
    deferred_tokens: int = 0  # an estimate
    faults: dict[str, Exception] = {}  # by stage
    precedent: Precedent | None = None  # for the next turn
    is_marked: bool = False  # Seamline added cache markers.
    order: Order | None = None  # what `request` was made from
    renewal: Outbound | None = None  # the request that would keep its cache entry warm


class _Job(Struct):
    ask: Ask
    table: RoutingTable
    target: Target
    lessons: Lessons
    so_far: Json | None
    observer: Observer | None
    model: str = ""  # the provider's id for it
    case: tuple[object, ...] = ()  # A precedent must match this. It is empty for a request that may use none.


Stages = tuple[tuple[str, Callable[[_Job, Draft, Plan], Iterable[str]]], ...]
_NOT_ENCODED = Outbound("", [])


def _advisor_policy(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    ask, target = job.ask, job.target
    refused = healing.ADVISOR in job.lessons
    ruling = advisor.apply_advisor_policy(draft, job.table, ask.scope, target.provider, ask.lane, refused=refused)
    if ruling.allowance and job.so_far is not None and draft.envelope.forced_tool == advisor_shape.NAME:
        advisor.release_tool_choice(draft)  # Otherwise the executor could only ever ask for advice.
    plan.ruling = ruling
    if ruling.trimmed:
        return (ADVISOR_TRIMMED,)
    return (ruling.decision,) if ruling.decision and not ruling.forwards else ()


def _tool_search_policy(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    mode, settings = job.target.provider.tool_search, job.table.server
    if mode == "expand" or bridge.TOOL_SEARCH in job.lessons:
        return (SEARCH_EXPANDED,) if tool_search.expand(draft) else ()
    ask = job.ask
    if mode != "inject" or not settings.tool_search or len(draft.tools) < settings.tool_search_threshold:
        return ()
    is_declined = not ask.may_inject or ask.counts_tokens or healing.INJECTION in job.lessons
    is_declined = is_declined or tool_search.mishandles_search(ask.user_agent)
    plan.injected = not is_declined and tool_search.inject(draft, settings)
    plan.deferred_tokens = tool_search.deferred_tokens(draft) if plan.injected else 0
    return (SEARCH_INJECTED,) if plan.injected else ()


def _past_refusals(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    if not job.lessons:
        return ()
    return [f"healed-{cause}" for cause in healing.apply_lessons(draft, job.lessons, job.target.provider.heals)]


def _adaptation(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    return job.target.provider.adapt(draft, job.lessons)


def _repairs(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    mode, capabilities = job.table.server.repair, job.target.provider.capabilities
    if mode == "off":
        return ()
    rules = RULES_BEFORE_TRANSLATION if draft.is_translated else RULES
    subject = draft if mode == "on" else draft.copy()
    plan.repairs = repair(subject, first_party=capabilities.is_strict, rules=rules, observer=job.observer)
    if job.ask.lone_surrogates:
        plan.repairs[LONE_SURROGATE] = job.ask.lone_surrogates
    return plan.repairs if mode == "on" else ()


def _markers(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    repeats, target = job.ask.repeats, job.target
    if repeats is None or healing.MARKERS in job.lessons or not markers.takes_markers(target):
        return ()
    plan.is_marked = markers.add_markers(draft, repeats, target.provider.cache_rules.lifetime or USUAL_LIFETIME)
    return (MARKERS_ADDED,) if plan.is_marked else ()


# Each returns the reason codes for what it changed. Repairs come last, so that they see the final `tools`.
_POLICIES: Stages = (("advisor", _advisor_policy), ("tool-search", _tool_search_policy))
_MENDS: Stages = (("healing", _past_refusals), ("other", _adaptation), ("repair", _repairs))
# Markers depend on the history and on what came before, so they are no part of a precedent.
_MARKING: Stages = (("other", _markers),)


def plan_attempt(
    ask: Ask,
    table: RoutingTable,
    target: Target,
    *,
    lessons: Lessons = NO_LESSONS,
    so_far: Json | None = None,
    observer: Observer | None = None,
) -> Plan:
    """`so_far` is the message that the client has had, in a turn that is being continued."""
    job, outline, provider = _Job(ask, table, target, lessons, so_far, observer), ask.outline, target.provider
    job.model = provider.model_id(target.model)
    if not (lessons or so_far is not None or observer or ask.lone_surrogates):
        history = outline.messages[-1].traits_so_far if outline.messages else 0
        traits = history & DECIDING_TRAITS, outline.envelope.traits & DECIDING_TRAITS
        caller = ask.scope, ask.betas, ask.user_agent, ask.may_inject, ask.counts_tokens, ask.lane
        job.case = table, target, outline.envelope.model, outline.envelope.continues_thread, traits, caller
    precedent = ask.precedent
    plan = _follow(precedent, job) if precedent is not None and precedent.case == job.case else _decide(job, {})
    if ask.repeats is not None and (fault := _run(_MARKING, job, plan)):
        plan = _decide(job, plan.faults)
        plan.faults |= fault
    if plan.ruling is None and ask.scope.limits_models:
        raise ApiError(500, "Seamline failed while checking the key's scope, so the request was not sent.")
    original = None if ask.lone_surrogates and table.server.repair == "on" else ask.body
    order = plan.order = Order(
        plan.draft, original, job.model, ask.counts_tokens, ask.query, lessons, table.largest_event, ask.user_profile
    )
    plan.request = provider.encode(order)
    plan.reasons += plan.request.reasons
    return plan


def sending(ask: Ask, plan: Plan, target: Target) -> Sending:
    provider = target.provider
    return Sending(plan.draft, ask.betas, plan.reasons, provider.model_id(target.model), provider.cache_rules)


def _follow(precedent: Precedent, job: _Job) -> Plan:
    """Take over the policies' edits, and run only the stages that have something to look at."""
    provider, draft = job.target.provider, Draft(job.ask.outline)
    draft.preamble, draft.is_translated = precedent.preamble, not provider.capabilities.runs_claude
    plan = Plan(draft, _NOT_ENCODED, precedent.ruling, precedent.watch, [*precedent.reasons], {}, precedent.injected)
    plan.precedent, plan.deferred_tokens = precedent, precedent.deferred_tokens
    if provider.adapts or (draft.traits | draft.preamble_traits) & WAKES_ANY:
        if fault := _run(_MENDS if provider.adapts else _MENDS[-1:], job, plan):
            return _decide(job, fault)
        if plan.repairs or provider.adapts:
            plan.watch = _watch(plan.ruling, draft, job.ask.lane)
    return plan


def _decide(job: _Job, faults: dict[str, Exception]) -> Plan:
    """Run every stage. A bug in one must not fail the request, so the work then starts over without it."""
    draft = Draft(job.ask.outline, job.ask.betas)
    draft.is_translated = not job.target.provider.capabilities.runs_claude
    plan = Plan(draft, _NOT_ENCODED, faults=faults)
    if job.so_far is not None:
        append_answer(draft, job.so_far)
    if job.model != draft.envelope.model:
        draft.set_member("model", encode(job.model))
    if fault := _run(_POLICIES, job, plan):
        return _decide(job, faults | fault)
    if job.case and plan.ruling and not faults and can_stand(draft, plan.ruling, plan.reasons):
        watch = _watch(plan.ruling, draft, job.ask.lane)
        plan.precedent = Precedent(
            job.case, draft.preamble, plan.ruling, watch, tuple(plan.reasons), plan.injected, plan.deferred_tokens
        )
    if fault := _run(_MENDS, job, plan):
        return _decide(job, faults | fault)
    plan.watch = _watch(plan.ruling, draft, job.ask.lane)
    return plan


def _run(stages: Stages, job: _Job, plan: Plan) -> dict[str, Exception] | None:
    """Run the stages, and return the bug that stopped one, if any did."""
    draft = plan.draft
    for name, stage in stages:
        before = draft.copy() if job.observer else draft
        try:
            reasons = () if name in plan.faults else stage(job, draft, plan)
        except ApiError:
            raise
        except Exception as error:
            return {name: error}
        if reasons:
            plan.reasons += reasons
            if job.observer and stage is not _repairs:  # Repairs report rule by rule themselves.
                job.observer(plan.reasons[-1], before, draft)
    return None


def _watch(ruling: Ruling | None, sent: Draft, lane: Lane) -> Watch:
    if ruling is None or (ruling.forwards and sent.envelope.continues_thread):
        return UNCHECKED
    if ruling.forwards and ruling.is_declared:
        pending = pending_advisor_calls(sent) if sent.traits & m.ADVISOR else frozenset()
        return Watch(True, True, pending, only_documented=lane == "translated")
    return Watch(True, intercepts=ruling.allowance is not None)
