"""What was decided for one target, as the client, the log and the metrics are told it. It holds nothing of the body."""

from msgspec import Struct

from proxy.messages.reasons import ADVISOR_FORWARDED
from proxy.observe.record import Record
from proxy.routing.policy.advisor import Ruling
from proxy.routing.policy.plan import Plan


class Summary(Struct, gc=False):
    body: str
    ruling: Ruling | None
    reasons: list[str]
    repairs: dict[str, int]

    @classmethod
    def of(cls, plan: Plan) -> "Summary":
        return cls(plan.request.kind, plan.ruling, plan.reasons, plan.repairs)

    def reasons_if(self, heals: list[str], *, accepted: bool) -> list[str]:
        """`heals` are the causes that this request was sent again for."""
        if not (self.reasons or heals):
            return []
        healed = [f"healed-{cause}" for cause in heals]
        tried = healed if accepted else [f"heal-failed-{cause}" for cause in heals]
        return list(dict.fromkeys([*(reason for reason in self.reasons if reason not in healed), *tried]))

    def record(self, record: Record, heals: list[str], *, accepted: bool) -> None:
        record.reasons += self.reasons_if(heals, accepted=accepted)
        record.count("bodies", self.body)
        if self.ruling is not None and self.ruling.decision is not None:
            record.count("advisor_decisions", self.ruling.decision)
            if self.ruling.decision == ADVISOR_FORWARDED:
                record.reasons.append(ADVISOR_FORWARDED)
        for rule, blocks in self.repairs.items():
            applied = "true" if rule in self.reasons else "false"
            record.count("repairs", rule, applied)
            record.count("repaired_blocks", rule, applied, amount=blocks)
            if applied == "false":
                record.reasons.append(f"observed:{rule}")
