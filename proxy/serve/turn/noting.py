"""What a turn notes for the account of cache savings. It runs on every turn, so it reads only what is at hand."""

from proxy.messages.caching import USUAL_LIFETIME
from proxy.messages.outline import model as m
from proxy.money.cache.warmth import Note
from proxy.routing.policy import markers
from proxy.routing.policy.plan import Plan
from proxy.routing.policy.renewal import is_renewable
from proxy.routing.table import Target
from proxy.serve.exchange import Exchange


def note_plan(exchange: Exchange, plan: Plan, target: Target, *, is_own: bool, may_continue: bool) -> Note | None:
    """Note what added markers and renewals could do for this turn.

    `is_own` says that it runs on the caller's credential. `may_continue` is false if no turn will build on this one,
    as with a request for a summary.
    """
    key, settings, renewer = exchange.scope.key, exchange.table.config.cache, exchange.runtime.renewer
    draft, provider, keep_warm = plan.draft, target.provider, key.keep_warm or settings.keep_warm
    note, outline = Note(provider.cache_rules.lifetime or USUAL_LIFETIME), draft.outline
    note.may_end_renewals = keep_warm == "on"
    if plan.is_marked:
        note.markers = "on"
    elif draft.traits & (m.RESULT | m.MARKED) == m.RESULT and (key.add_markers or settings.add_markers) == "observe":
        note.markers = "observe" if markers.is_unmarked(outline) and markers.takes_markers(target) else "off"
    # With another provider, an earlier turn of this conversation may have run on the operator's credential.
    if keep_warm == "off" or (is_own and len(exchange.table.providers) == 1):
        return None if note.markers == "off" else note
    if may_continue and not is_own and provider.capabilities.renew and is_renewable(draft):
        ttls = outline.envelope.marker_ttls + outline.messages[-1].ttls_so_far
        note.has_hourly_part = "1h" in ttls
        if "5m" in ttls or not note.has_hourly_part:
            note.keep_warm = "observe" if exchange.scope.name in renewer.losing else keep_warm
    return note


def note_markers(plan: Plan) -> Note | None:
    """A request that no turn follows, such as a side call, still pays for and gains from added markers."""
    return Note(USUAL_LIFETIME, markers="on") if plan.is_marked else None
