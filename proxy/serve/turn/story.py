"""One Messages request, from its body to the end of the one message that answers it."""

from proxy.messages.errors import Limited
from proxy.messages.outline.read import MisfitError
from proxy.routing.policy.plan import Ask
from proxy.routing.table import Route
from proxy.serve.body import read_body, whole_body
from proxy.serve.exchange import Exchange
from proxy.serve.relay.client import ClientStream
from proxy.serve.relay.place import Moved
from proxy.serve.relay.results import Failure, Paused, Refused, Result, WantsAdvice
from proxy.serve.relay.send import conclude
from proxy.serve.turn.continuation import Continuation
from proxy.serve.turn.misfit import forward_misfit
from proxy.serve.turn.reading import read_ask
from proxy.serve.turn.turn import Turn


async def tell(turn: Turn) -> Result:
    """Try each target, then continue the answer to its end. Any step may raise `ApiError`."""
    for target in turn.place or turn.targets:
        visit = turn.visit(target)
        try:
            result = await visit.send()
            while isinstance(result, Refused) and (turn.waits_out(result) or await visit.heals(result)):
                result = await visit.send()
        except Limited as refusal:
            turn.pass_over(refusal)
            continue
        except Moved:
            turn.move_on()
            continue
        if not isinstance(result, Failure):
            break
        result = visit.verdict(result)
        if not turn.fails_over(result):
            return result
    else:
        return turn.most_useful_failure()
    later = None
    while isinstance(result, (Paused, WantsAdvice)):
        later = later or Continuation(turn, visit, _consult)
        result = await (later.resume() if isinstance(result, Paused) else later.advise())
    return result


async def serve_messages(exchange: Exchange) -> None:
    turn = await _open(exchange)
    if turn is not None:
        with turn:
            conclude(exchange, exchange.client, turn.seen_by_client(await tell(turn)))


async def _open(exchange: Exchange) -> Turn | None:
    """Read the body and build the turn.

    This is a separate function so that no local variable keeps the body during the stream.
    """
    if (body := whole_body(exchange)) is None:
        body = await read_body(exchange)
        await exchange.admit_again()
    try:
        return Turn(exchange, exchange.client, *await read_ask(exchange, body))
    except MisfitError as error:
        problem = str(error)
    conclude(exchange, exchange.client, await forward_misfit(exchange, body, problem))
    return None


async def _consult(exchange: Exchange, listener: ClientStream, question: Ask, route: Route) -> tuple[Result, Turn]:
    """Ask the proxy's Advisor, in a turn of its own whose client is the proxy."""
    with Turn(exchange, listener, question, route) as turn:
        return await tell(turn), turn
