"""Valid JSON that is not shaped like a Messages request. The upstream is the judge of it, unless that is unsafe."""

from functools import partial

from proxy.messages.errors import ApiError
from proxy.messages.estimate import Demand, body_tokens
from proxy.messages.outline.read import read_model
from proxy.messages.stream.joiner import Joiner
from proxy.messages.stream.pairing import UNCHECKED
from proxy.routing.providers.base import COUNT_TOKENS, UNCHANGED, Outbound
from proxy.routing.table import Target
from proxy.serve.exchange import Exchange
from proxy.serve.relay.leg import Leg
from proxy.serve.relay.results import Refused, Result
from proxy.serve.relay.send import send
from proxy.serve.turn.reading import query_of


async def forward_misfit(exchange: Exchange, body: bytes, problem: str) -> Result:
    table, scope, record = exchange.table, exchange.scope, exchange.record
    record.model = await exchange.runtime.off_loop(record.owner, partial(read_model, body))
    default = table.default
    # A budget reserves by the model and `max_tokens`, and neither can be trusted here.
    if default is None or table.resolve(record.model).lane != "native" or scope.limits_models or scope.key.has_budget:
        raise ApiError(400, f"Seamline cannot check this request's route or scope, because it does not fit: {problem}.")
    if not scope.allows_provider(default.name):
        raise scope.refusal(f'the provider "{default.name}"')
    record.lane, record.provider = "native", default.name
    record.count("bodies", "identical")
    joiner = Joiner(table.largest_event)
    joiner.begin_leg(default.name, UNCHECKED, may_pause=False)
    target, is_message = Target(default, record.model), record.path != COUNT_TOKENS
    leg = Leg(exchange, target, exchange.client, UNCHANGED, joiner if is_message else None, delays_commit=False)
    request = Outbound(record.path + query_of(exchange), [body], exchange.caller.betas)
    demand = Demand(await exchange.runtime.off_loop(record.owner, partial(body_tokens, body)))
    result = await send(leg, request, on_own_credential=exchange.is_on_own_credential(default), demand=demand)
    record.refused_body = body if isinstance(result, Refused) else None
    return result
