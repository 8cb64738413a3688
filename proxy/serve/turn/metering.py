"""Money is set aside before a Messages request goes upstream, and its tokens are counted however it ends."""

from proxy.money.prices import prompt_tokens
from proxy.routing.providers.base import Outbound
from proxy.routing.table import Target
from proxy.serve.relay.client import State
from proxy.serve.relay.leg import Leg
from proxy.serve.relay.results import Broken, Refused, Result
from proxy.serve.relay.send import send


async def send_metered(
    leg: Leg, request: Outbound, target: Target, purpose: str, max_tokens: int | None, *, on_own_credential: bool
) -> Result:
    exchange, record, decoder = leg.exchange, leg.exchange.record, request.decoder
    is_advisor = leg.client is not exchange.client
    purpose = "advisor" if is_advisor else purpose
    if leg.joiner is None:  # counting tokens is free
        return await send(leg, request, purpose, target.model, on_own_credential=on_own_credential)
    spend = leg.joiner.spend
    spend.model = spend.target_model = target.model
    spend.is_advisor, spend.on_own_credential = is_advisor, on_own_credential
    spend.attempt, spend.request_bytes = len(record.attempts), sum(map(len, request.body))
    if exchange.ticket is not None and not on_own_credential:
        may_refuse = is_advisor or exchange.client.state is State.WAITING
        await exchange.ticket.reserve(
            spend.provider, target.model, record.session, spend.request_bytes, max_tokens or 0, may_refuse=may_refuse
        )
    result = None
    try:
        result = await send(leg, request, purpose, target.model, on_own_credential=on_own_credential)
        return result
    finally:
        leg.settle()
        spend.model = decoder.model or spend.model
        if decoder.usage and not spend.is_final:
            spend.usage.update(decoder.usage)
        if request.kind == "translated" and not prompt_tokens(spend.usage):
            spend.is_final = False  # the server reported none, and the closing zeros are the translator's
        if spend.has_output or any(spend.usage.values()) or not _was_turned_away(leg, result):
            record.spends.append(spend)


def _was_turned_away(leg: Leg, result: Result | None) -> bool:
    if leg.connection is None or leg.status >= 300:
        return True
    return isinstance(result, Refused) or (isinstance(result, Broken) and result.cause == "connect")
