"""The legs after the first: resuming a paused turn, and answering calls to the proxy's Advisor."""

from typing import Any

from proxy import marks
from proxy.errors import ApiError, read_error
from proxy.outline import advisor_shape
from proxy.outline.read import read_request
from proxy.policy.consultation import advice_content, consultation_body, failure_content
from proxy.policy.own_advisor import Allowance
from proxy.policy.plan import Ask
from proxy.server.dispatch import MESSAGES, Dispatch
from proxy.server.exchange import Exchange
from proxy.server.leg import Answer
from proxy.server.output import Output
from proxy.stream.message import Json, assemble
from proxy.wire.text import read_object

_MOST_PAUSES = 5
# An executor that keeps calling after it was told no would otherwise never end its turn.
_MOST_TURNED_AWAY = 3


class Continuation:
    def __init__(self, exchange: Exchange, dispatch: Dispatch) -> None:
        self._exchange, self._dispatch = exchange, dispatch
        self._joiner, self._output = dispatch.joiner, dispatch.output
        self._pauses = self._turned_away = 0

    async def run(self) -> Answer | None:
        """`None` if the message ended whole."""
        answer = None
        while answer is None and self._joiner.is_held:
            answer = await (self._advise() if self._joiner.blocks.asked else self._resume_pause())
        return answer

    async def _resume_pause(self) -> Answer | None:
        outcome = "relayed-limit"
        if self._pauses < _MOST_PAUSES:
            self._pauses += 1
            legs = len(self._joiner.spends)
            answer = await self._next_leg()
            if self._dispatch.leg is not None and self._dispatch.leg.is_committed:
                self._exchange.record.count("pauses", "continued")
                return answer
            del self._joiner.spends[legs:]
            outcome = "relayed-failure"
        self._exchange.record.count("pauses", outcome)
        self._output.write(self._joiner.release())
        return None

    async def _advise(self) -> Answer | None:
        joiner, blocks, write = self._joiner, self._joiner.blocks, self._output.write
        ruling = self._dispatch.plan.ruling
        assert ruling is not None and ruling.allowance is not None
        if joiner.stop_reason not in ("tool_use", "end_turn"):
            write(blocks.release_deferred() + joiner.release())
            return None
        resumes = not blocks.calls_client
        if resumes:
            write(blocks.release_deferred())  # a leg that is resumed must end on its last result
        for number in range(blocks.asked):
            call_id = marks.mint_consultation_id(resumes=resumes and number == blocks.asked - 1)
            write(blocks.insert(advisor_shape.call_block(call_id)))
            if number < ruling.allowance.uses_left:
                content = await self._consult(ruling.allowance)
            else:
                content = advisor_shape.error_content("max_uses_exceeded")
                self._turned_away += 1
            blocks.outcomes.append("proxy-advised" if "text" in content else "proxy-error")
            write(blocks.insert(advisor_shape.result_block(call_id, content)))
        if resumes and self._turned_away < _MOST_TURNED_AWAY:
            return await self._next_leg()
        write(blocks.release_deferred() + joiner.release("end_turn" if resumes else "tool_use"))
        return None

    async def _consult(self, allowance: Allowance) -> Json:
        exchange, ask, route = self._exchange, self._dispatch.ask, self._exchange.table.advisor
        assert ask is not None and route is not None
        body = consultation_body(
            read_object(ask.outline.body) or {"messages": []}, self._so_far(), route.name, allowance
        )
        betas = tuple(beta for beta in ask.betas if not advisor_shape.is_beta(beta))
        question = Ask(body, *read_request(body), betas, ask.scope, route.lane)
        output = Output(None, exchange.table.largest_event)
        consultation = Dispatch(exchange, question, output, MESSAGES, is_consultation=True)
        try:
            answer = await consultation.first_leg(route)
        except ApiError as error:
            return failure_content(error)
        finally:
            for spend in consultation.joiner.spends if output.is_open else ():
                spend.is_advisor = True
                self._joiner.spends.append(spend)
            consultation.close()
        if answer is not None:
            return failure_content(ApiError(answer.status, read_error(answer.body).message))
        return advice_content(assemble(bytes(output.kept or b"")), allowance)

    async def _next_leg(self) -> Answer | None:
        """The resend holds what the client has seen, which is also what it will replay."""
        return await self._dispatch.next_leg(assemble(bytes(self._output.kept or b"")))

    def _so_far(self) -> list[Any]:
        return list(assemble(bytes(self._output.kept or b""))["content"])
