"""The one way in which a request goes upstream: reserve, wait, authorize, fetch, and read the usage."""

import asyncio
import time
from collections.abc import AsyncIterator

from proxy.messages.errors import DO_NOT_RETRY, ApiError, read_error
from proxy.messages.estimate import Demand
from proxy.messages.stream.usage import LegUsage
from proxy.messages.wire.splice import Buffer
from proxy.money.usage import read_usage
from proxy.net.upstream import UpstreamError
from proxy.observe.record import Attempt, milliseconds
from proxy.routing.providers.base import CredentialError, Outbound
from proxy.routing.queue.line import Waiter
from proxy.routing.table import Target
from proxy.serve.context import Context
from proxy.serve.relay.client import ClientStream
from proxy.serve.relay.leg import Leg
from proxy.serve.relay.place import Place
from proxy.serve.relay.results import Broken, Failure, Refused, Result

_MAY_WAIT = ("request", "heal")
_OUTCOMES = {"timeout": "timeout", "cut": "cut"}


async def send(
    leg: Leg,
    request: Outbound,
    purpose: str = "request",
    *,
    on_own_credential: bool,
    demand: Demand | None = None,
    upload: AsyncIterator[Buffer] | None = None,
) -> Result:
    """Takes the body out of `request`, and lets go of it as soon as the response begins.

    With a `demand`, the request is for a message: money is set aside, and its tokens are counted however it ends.
    """
    context, target, provider = leg.context, leg.target, leg.provider
    record, ticket, services = context.record, context.ticket, context.services
    spend = leg.joiner.spend if leg.joiner is not None else None
    if spend is not None and demand is not None:
        spend.target_model, spend.sent_model = target.model, provider.model_id(target.model)
        spend.is_advisor, spend.on_own_credential = purpose == "advisor", on_own_credential
        spend.prompt_estimate = demand.prompt_tokens
        if ticket is not None and ticket.has_budget:
            price = services.prices.of(provider.name, target.model, spend.sent_model, demand.modifiers)
            amount = 0 if on_own_credential else price.ceiling(demand)
            # A turn that has begun is never cut, but one that has cost nothing yet may go without advice.
            may_refuse = not context.has_begun or (spend.is_advisor and not record.bill.budgeted)
            if not ticket.covers(record, amount, may_refuse=may_refuse):
                await ticket.reserve(amount)
        if not on_own_credential:
            leg.limited_model = spend.sent_model
    if context.place is not None and purpose in _MAY_WAIT:
        await _wait(leg, context.place)
    elif leg.limited_model is not None and provider.settings.queue_seconds and purpose != "renewal":
        # An answer that has begun does not wait, but the queue must know what it takes of the limit.
        leg.spot = services.queues.of(provider, leg.limited_model), Waiter(record.key)
        leg.spot[0].note_sent(leg.spot[1], time.monotonic())
    started, result = time.monotonic(), None
    attempt = Attempt(provider.name, target.model[:100], purpose, at_ms=milliseconds(started - record.started))
    record.attempts.append(attempt)
    context.timed.append(leg)
    try:
        try:
            if on_own_credential or (credential := provider.key_lines) is None:
                credential = await provider.authorize(request, context.caller if on_own_credential else None)
            pieces, request.body = [provider.head(request, context.caller, credential), *request.body], []
            timeout, head_only = context.table.server.connect_timeout_seconds, request.method == "HEAD"
            await services.pool.fetch(provider.url.origin, pieces, leg, timeout, upload, head_only)
        except CredentialError as error:
            result = leg.result(UpstreamError("auth", str(error)))
        except UpstreamError as error:
            result = leg.result(error)
        else:
            result = leg.result(None)
        finally:
            context.timed.remove(leg)
            leg.let_go()
        while result is None:
            await asyncio.sleep(0)
            result = leg.result(None)
        if leg.status == 401 and not on_own_credential:
            provider.doubt_credential()
        if isinstance(result, Failure):
            attempt.failure = result.cause
            if leg.limited_model is not None and isinstance(result, Refused):
                _note_limit(leg, result)
        return result
    finally:
        attempt.status, attempt.request_id = leg.status, leg.request_id
        attempt.ms = milliseconds(time.monotonic() - started)
        if spend is not None and _has_used_tokens(leg, request, spend, result):
            usage = record.usages[len(record.attempts) - 1] = read_usage(spend)
            record.bill.add(usage, services.prices)
            if leg.spot is not None and usage.is_reported:
                leg.spot[0].learn(usage)


async def _wait(leg: Leg, place: Place) -> None:
    leg.spot = await place.wait(leg.target)
    if leg.context.record.queued:
        _check_rights(leg.context, leg.target)


def _check_rights(context: Context, target: Target) -> None:
    """A wait can take minutes, in which the request's key may have been revoked, rotated or narrowed."""
    old, new = context.scope, context.services.table.scope_named(context.record.key, context.record.team)
    if new is None or (new is not old and new.issuer is None and new.key.digest != old.key.digest):
        raise ApiError(401, "This request's key was revoked or expired while it waited.", headers=DO_NOT_RETRY)
    if not new.allows(target):
        raise new.refusal(f'the model "{target.name[:100]}"')


def _note_limit(leg: Leg, refusal: Refused) -> None:
    if refusal.will_pass(named := dict(leg.headers)):
        leg.hear_limits(named)
        if leg.spot is not None:
            leg.spot[0].take(leg.spot[1], refusal, named)


def _has_used_tokens(leg: Leg, request: Outbound, spend: LegUsage, result: Result | None) -> bool:
    """Complete `spend` with what only the decoder saw. False for a request that was refused or never arrived."""
    decoder = request.decoder
    spend.model, spend.billing = decoder.model or spend.model or spend.target_model, decoder.billing
    if request.kind == "translated" and not spend.has_input:
        spend.is_final = False  # the server reported none, and the closing zeros are the translator's
    if not spend.is_final:
        spend.usage.update(decoder.usage or ())
        spend.output_characters += decoder.withheld
    if spend.has_output or spend.output_characters or any(spend.usage.values()):
        return True
    is_turned_away = isinstance(result, Refused) or (isinstance(result, Broken) and result.cause == "connect")
    return leg.connection is not None and leg.status < 300 and not is_turned_away


def conclude(context: Context, client: ClientStream, result: Result) -> None:
    """End the client's response with the result that counts, and record what it was."""
    record = context.record
    if isinstance(result, Failure):
        record.provider = result.provider
        if isinstance(result, Refused):
            record.outcome, record.upstream_error = "ok" if result.status < 400 else "upstream-error", result.body
            for credential in context.caller.credentials:
                if len(credential) >= 6:  # a shorter one could be an ordinary word
                    record.upstream_error = record.upstream_error.replace(credential, b"***")
        else:
            record.outcome, record.error = _OUTCOMES.get(result.cause, "unreachable"), read_error(result.body).message
        client.reasons = client.reasons if result.reasons is None else result.reasons
        client.fail(result.status, result.headers, result.body, result.event)
    else:
        record.outcome = "ok"
        client.end()
    if record.first_byte is None:
        record.first_byte = time.monotonic() - record.started
