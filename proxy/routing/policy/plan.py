"""Builds what one target is sent, from the client's original bytes. `_STAGES` alone states the order of the edits."""

from collections.abc import Iterable
from functools import partial

from msgspec import Struct, field

from proxy.messages.caching import Sending
from proxy.messages.errors import ApiError
from proxy.messages.outline import advisor_shape
from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Outline
from proxy.messages.reasons import ADVISOR_TRIMMED, SEARCH_EXPANDED, SEARCH_INJECTED
from proxy.messages.repairs import healing
from proxy.messages.repairs.healing import NO_LESSONS, Lessons
from proxy.messages.repairs.rules import LONE_SURROGATE, RULES, RULES_BEFORE_TRANSLATION, Observer, repair
from proxy.messages.repairs.server_pairs import pending_advisor_calls
from proxy.messages.stream.message import Json
from proxy.messages.stream.pairing import UNCHECKED, Watch
from proxy.messages.wire.splice import encode
from proxy.routing.policy import advisor, tool_search
from proxy.routing.policy.advisor import Ruling
from proxy.routing.policy.continuation import append_answer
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


class Plan(Struct):
    draft: Draft
    request: Outbound = field(default_factory=partial(Outbound, "", []))  # filled in last
    ruling: Ruling | None = None
    watch: Watch = UNCHECKED
    reasons: list[str] = []  # what was changed
    repairs: dict[str, int] = {}  # found, whether or not they were applied
    injected: bool = False
    faults: dict[str, Exception] = {}  # by stage


class _Job(Struct):
    ask: Ask
    table: RoutingTable
    target: Target
    lessons: Lessons
    so_far: Json | None
    observer: Observer | None


def _advisor_policy(job: _Job, draft: Draft, plan: Plan) -> Iterable[str]:
    ask, target = job.ask, job.target
    refused = healing.ADVISOR in job.lessons
    ruling = advisor.apply_advisor_policy(draft, job.table, ask.scope, target.provider, ask.lane, refused=refused)
    if ruling.allowance and job.so_far is not None and draft.envelope.forced_tool == advisor_shape.NAME:
        advisor.release_tool_choice(draft)  # or the executor could never do anything else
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


# Each returns the reason codes for what it changed. Repairs come last, so that they see the final `tools`.
_STAGES = (
    ("advisor", _advisor_policy),
    ("tool-search", _tool_search_policy),
    ("healing", _past_refusals),
    ("other", _adaptation),
    ("repair", _repairs),
)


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
    plan = _run_stages(_Job(ask, table, target, lessons, so_far, observer), {})
    if plan.ruling is None and ask.scope.limits_models:
        raise ApiError(500, "Seamline failed while checking the key's scope, so the request was not sent.")
    plan.watch = _watch(plan.ruling, plan.draft)
    original = None if ask.lone_surrogates and table.server.repair == "on" else ask.body
    model = target.provider.model_id(target.model)
    order = Order(
        plan.draft, original, model, ask.counts_tokens, ask.query, lessons, table.largest_event, ask.user_profile
    )
    plan.request = target.provider.encode(order)
    plan.reasons += plan.request.reasons
    return plan


def sending(ask: Ask, plan: Plan, target: Target) -> Sending:
    provider = target.provider
    return Sending(plan.draft, ask.betas, plan.reasons, provider.model_id(target.model), provider.cache_rules)


def _run_stages(job: _Job, faults: dict[str, Exception]) -> Plan:
    """Run each stage. A bug in one must not fail the request, so the work then starts over without it."""
    draft = Draft(job.ask.outline, job.ask.betas)
    draft.is_translated = not job.target.provider.capabilities.runs_claude
    plan = Plan(draft, faults=faults)
    if job.so_far is not None:
        append_answer(draft, job.so_far)
    if (model := job.target.provider.model_id(job.target.model)) != draft.envelope.model:
        draft.set_member("model", encode(model))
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
    return plan


def _watch(ruling: Ruling | None, sent: Draft) -> Watch:
    if ruling is None or (ruling.forwards and sent.envelope.continues_thread):
        return UNCHECKED
    if ruling.forwards and ruling.is_declared:
        return Watch(True, True, pending_advisor_calls(sent) if sent.traits & m.ADVISOR else frozenset())
    return Watch(True, intercepts=ruling.allowance is not None)
