"""Valid JSON that is not shaped like a Messages request. The upstream is the judge of it, unless that is unsafe."""

from proxy.errors import ApiError
from proxy.outline.read import MisfitError, read_model
from proxy.providers.base import UNCHANGED, Outbound
from proxy.server.dispatch import COUNT_TOKENS
from proxy.server.exchange import Exchange
from proxy.server.leg import Answer, Leg
from proxy.server.output import Output
from proxy.stream.joiner import Joiner
from proxy.stream.pairing import UNCHECKED
from proxy.upstream.connection import Headers


async def forward_misfit(
    exchange: Exchange, body: bytes, path: str, misfit: MisfitError, output: Output
) -> Answer | None:
    """`None` if a whole message went to the output."""
    table, scope, record = exchange.table, exchange.scope, exchange.record
    record.model = read_model(body)
    default = table.default
    if default is None or table.resolve(record.model).lane != "native" or scope.limits_models:
        raise ApiError(400, f"Seamline cannot check this request's route or scope, because it does not fit: {misfit}.")
    if not scope.allows_provider(default.name):
        raise ApiError(403, f'The key "{scope.name}" may not use the provider "{default.name}".')
    record.lane, record.provider = "native", default.name
    record.count("bodies", "identical")
    limit = table.largest_event
    joiner = Joiner(limit)
    joiner.begin_leg(default.name, UNCHECKED, may_pause=False)
    record.spends = joiner.spends

    def commit(headers: Headers, is_events: bool) -> None:
        output.open(headers, streams=is_events, keeps=False)

    leg = Leg(
        exchange,
        default,
        None if record.path == COUNT_TOKENS else joiner,
        output,
        UNCHANGED,
        commit,
        holds=False,
        limit=limit,
    )
    head = await exchange.head(default, Outbound(path, [body], exchange.caller.betas))
    return await leg.run([head, body])
