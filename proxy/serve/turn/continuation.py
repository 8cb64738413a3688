"""The legs after the first: resuming a paused turn, and answering calls to the proxy's Advisor."""

from collections.abc import Awaitable, Callable
from functools import partial

from proxy.messages import signatures
from proxy.messages.errors import ApiError, Limited, read_error
from proxy.messages.outline import advisor_shape
from proxy.messages.outline.read import read_request
from proxy.messages.stream.message import Json, assemble
from proxy.messages.wire.text import read_object
from proxy.routing.choice import failover_cause
from proxy.routing.policy.consultation import advice_content, consultation_body, failure_content
from proxy.routing.policy.own_advisor import Allowance
from proxy.routing.policy.plan import Ask
from proxy.routing.table import Route
from proxy.serve.exchange import Exchange
from proxy.serve.relay.client import ClientStream
from proxy.serve.relay.results import COMPLETED, Broken, Failure, Refused, Result
from proxy.serve.turn.turn import Turn
from proxy.serve.turn.visit import Visit

_MOST_PAUSES = 5
# An executor that keeps calling after it was told no would otherwise never end its turn.
_MOST_TURNED_AWAY = 3
# A question to the Advisor keeps only the client's betas for long context, login and cache lifetime.
_BETAS_OF_A_QUESTION = ("context-1m", "oauth-", "claude-code-", "extended-cache-ttl")
_NO_ADVICE = "Seamline's own Advisor failed, so a turn went on without advice"

Consult = Callable[[Exchange, ClientStream, Ask, Route], Awaitable[tuple[Result, Turn]]]


class Continuation:
    __slots__ = ("_ask_advisor", "_pauses", "_turn", "_turned_away", "_visit")

    def __init__(self, turn: Turn, visit: Visit, ask_advisor: Consult) -> None:
        self._turn, self._visit, self._ask_advisor = turn, visit, ask_advisor
        self._pauses = self._turned_away = 0

    async def resume(self) -> Result:
        """Continue a paused turn, or relay the pause if that cannot be done."""
        visit, record = self._visit, self._turn.exchange.record
        outcome = "relayed-limit"
        if self._pauses < _MOST_PAUSES:
            self._pauses += 1
            legs = len(visit.joiner.spends)
            result = await visit.send(self._so_far())
            if visit.leg is not None and visit.leg.is_committed:
                record.count("pauses", "continued")
                return result
            del visit.joiner.spends[legs:]
            outcome = "relayed-failure"
        record.count("pauses", outcome)
        self._turn.client.write(visit.joiner.release())
        return COMPLETED

    async def advise(self) -> Result:
        joiner, write, allowance = self._visit.joiner, self._turn.client.write, self._visit.allowance
        blocks = joiner.blocks
        assert allowance is not None
        if joiner.stop_reason not in ("tool_use", "end_turn"):
            write(blocks.release_deferred() + joiner.release())
            return COMPLETED
        resumes = not blocks.calls_client
        if resumes:
            write(blocks.release_deferred())  # a leg that is resumed must end on its last result
        for number in range(blocks.asked):
            call_id = signatures.mint_consultation_id(resumes=resumes and number == blocks.asked - 1)
            write(blocks.insert(advisor_shape.call_block(call_id)))
            if number < allowance.uses_left:
                content = await self._consult(allowance)
            else:
                content = advisor_shape.error_content("max_uses_exceeded")
                self._turned_away += 1
            blocks.outcomes.append("proxy-advised" if "text" in content else "proxy-error")
            write(blocks.insert(advisor_shape.result_block(call_id, content)))
        if resumes and self._turned_away < _MOST_TURNED_AWAY:
            return await self._visit.send(self._so_far())
        write(blocks.release_deferred() + joiner.release("end_turn" if resumes else "tool_use"))
        return COMPLETED

    async def _consult(self, allowance: Allowance) -> Json:
        exchange, route = self._turn.exchange, self._turn.exchange.table.advisor
        assert route is not None
        listener = ClientStream(None, exchange.table.largest_event)
        try:
            write = partial(_question, self._turn.retention.ask, self._so_far(), route, allowance)
            result, turn = await self._ask_advisor(exchange, listener, await self._visit.work(write), route)
        except ApiError as error:
            cause = "budget" if isinstance(error, Limited) else "refused"
            self._report(route.targets[0].provider.name, cause, error.status, error.message)
            return failure_content(error)
        if listener.kept is not None and turn.last is not None:
            self._visit.joiner.spends += turn.last.joiner.spends
        if isinstance(result, Failure):
            error_said = read_error(result.body).message
            status = 402 if isinstance(result, Refused) and result.is_out_of_money else result.status
            cause = failover_cause(status, result.cause) or "refused"
            # A provider's own words could quote the transcript, so only Seamline's go to the log.
            self._report(result.provider, cause, result.status, error_said if isinstance(result, Broken) else None)
            return failure_content(ApiError(result.status, error_said))
        content = advice_content(assemble(bytes(listener.kept or b"")), allowance)
        if "text" not in content and turn.last is not None:
            self._report(turn.last.target.provider.name, "empty", 200)
        return content

    def _report(self, provider: str, cause: str, status: int, problem: str | None = None) -> None:
        """Count and log a failed consultation. The request succeeds, so nothing else would tell the operator."""
        exchange = self._turn.exchange
        exchange.record.count("advisor_failures", provider, cause)
        details = {"status": status, "id": exchange.record.id} | ({"problem": problem} if problem else {})
        exchange.runtime.log.warn_seldom(_NO_ADVICE, {"provider": provider, "cause": cause}, **details)

    def _so_far(self) -> Json:
        """The message as the client has seen it. A later leg sends just that, as the client's next turn will."""
        return assemble(bytes(self._turn.client.kept or b"")) | self._visit.joiner.held_ending


def _question(ask: Ask, so_far: Json, route: Route, allowance: Allowance) -> Ask:
    body = consultation_body(
        read_object(ask.outline.body) or {"messages": []}, so_far["content"], route.name, allowance
    )
    betas = tuple(beta for beta in ask.betas if beta.startswith(_BETAS_OF_A_QUESTION))
    return Ask(body, *read_request(body), betas, ask.scope, route.lane, user_profile=ask.user_profile)
