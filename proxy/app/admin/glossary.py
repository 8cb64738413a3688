"""What the console says about each code in a ledger row: what happened, and what to do."""

from msgspec import Struct

from proxy.messages.reasons import WHY
from proxy.messages.repairs.rules import RULE_NAMES
from proxy.money.cache import causes
from proxy.observe.record import FAILOVER_CAUSES
from proxy.routing.choice import failover_cause
from proxy.routing.providers.formats import HEAL_CAUSES


class Note(Struct, frozen=True, omit_defaults=True):
    what: str = ""
    advice: str = ""
    title: str = ""  # If this is empty, the page makes a title from the code.
    kind: str = ""  # its mark on the chart; a routine decision has none
    variants: dict[str, str] = {}  # advice that replaces the usual: for a miss by its author, else by circumstance
    verdict: str = ""  # of a miss, with places for its author, its place and its cost


def _error(title: str, what: str, advice: str, **variants: str) -> Note:
    """The variant `all` is for a request that failed at several targets, and `own` for the caller's credential."""
    return Note(what, advice, title, "error", variants)


_STAND_IN = "Clients retry this. If it lasts, add a second target in a combo."
_ALL_FAILED = "Clients retry this. Every target that was tried failed, so check the providers' status pages."
_CHECK_THE_ACCOUNT = "Check that provider's key, its credit and its access to the model."
_ASK_FOR_QUOTA = "If this is frequent, ask for more quota, or set queue_seconds so that requests wait their turn."

# These are keyed by outcome. A key with the exact status wins over one with `4xx`, and that over the outcome alone.
_ENDINGS = {
    "upstream-error": _error(
        "The provider failed", "It answered with an error of its own.", _STAND_IN, all=_ALL_FAILED
    ),
    "upstream-error 4xx": _error(
        "The provider refused the request",
        "The same request will fail again, so clients do not retry it.",
        "Change what the provider's message names.",
    ),
    **dict.fromkeys(
        ("upstream-error 408", "upstream-error 409"),
        _error("The provider gave up on the request", "It timed out or met a conflict.", _STAND_IN, all=_ALL_FAILED),
    ),
    "upstream-error 400": _error(
        "The provider refused the request",
        "Seamline has no repair for this refusal, so the same request will fail again.",
        "If the prompt is too long, compact the conversation. Otherwise set capture in the config, and run "
        "seamline explain on the file that the next failure leaves.",
    ),
    **dict.fromkeys(
        ("upstream-error 401", "upstream-error 402", "upstream-error 403"),
        _error(
            "The provider refused the credential",
            "Its key may not make this call.",
            _CHECK_THE_ACCOUNT,
            own="The credential is the caller's own: they should sign in again, or check their plan.",
        ),
    ),
    "upstream-error 404": _error(
        "The provider has no such model", "It knows neither that model nor that path.", "Check the model's name."
    ),
    "upstream-error 413": _error(
        "The request was too large", "It is over the provider's limit.", "Remove large images or compact it."
    ),
    "upstream-error 429": _error(
        "The provider's rate limit was hit",
        "Its account is over its quota.",
        _ASK_FOR_QUOTA,
        all="Every target that was tried failed. If this is frequent, ask for more quota.",
        own="The limit is that of the caller's own plan or key, so they have to wait for it.",
    ),
    "unreachable": _error(
        "The provider could not be reached",
        "No connection to it could be made.",
        "Check its base_url, and the network and any HTTPS_PROXY on the way to it.",
    ),
    "timeout": _error(
        "The provider fell silent", "It sent nothing for upstream_timeout_seconds.", _STAND_IN, all=_ALL_FAILED
    ),
    "cut": _error(
        "The answer was cut off",
        "The provider's connection ended before the answer did.",
        "Clients retry this. If it recurs after the same time, look for a timeout between Seamline and the provider.",
    ),
    "rejected": _error(
        "Seamline refused the request", "It did not go upstream.", "The client has to change what the message names."
    ),
    "rejected 401": _error(
        "The key was not accepted",
        "It is missing, unknown, revoked, replaced, disabled or expired.",
        "An admin can enable it, give it a later expiry or make a new one, under Keys.",
    ),
    "rejected 403": _error(
        "The key may not do this",
        "The model, provider or path is outside its scope.",
        "Use one that the message lists, or have an admin widen the key under Keys.",
    ),
    "rejected 429": _error(
        "The key reached a limit",
        "Seamline refused the request, and it cost nothing.",
        "Clients wait out a rate, but stop at a budget. If the work is wanted, an admin can raise the limit.",
    ),
    "overloaded": _error(
        "Seamline had no room",
        "It was stopping, or at its limit of streams or bytes.",
        "Clients retry this. If it lasts, raise max_streams or max_inflight_mb, or add workers.",
    ),
    "fault": _error(
        "Seamline failed", "This is a bug in Seamline.", "Report the Internal fault line in its log at this time."
    ),
    "cancelled": Note("It closed the connection before the answer ended.", title="The client left"),
}

_NO_HARM = "Nothing, unless it is frequent: then move the other target to the front of the combo."
_FAILOVERS = {
    "connect": ("That target could not be reached.", "Check its base_url and the network to it."),
    "timeout": ("That target did not answer in time.", _NO_HARM),
    "cut": ("That target closed the connection before any content.", _NO_HARM),
    "error-event": ("That target sent an error before any content.", _NO_HARM),
    "auth": ("That target refused its credential.", _CHECK_THE_ACCOUNT),
    "not-found": ("That target does not know the model.", "Check the model's name in the combo."),
    "rate-limit": ("That target was over its rate limit.", _ASK_FOR_QUOTA),
    "overloaded": ("That target was overloaded.", _NO_HARM),
    "server-error": ("That target had an error of its own.", _NO_HARM),
}

_MENDED = "Nothing: Seamline mended it, and makes the same mend on every later turn."
_OBSERVED = 'Set repair = "on" to have it mended.'
_HEALED = "Nothing: Seamline sent it again, and remembers, so later turns are not refused first."
_NOT_HEALED = "The resend was refused too. Read the provider's error: the request has a second problem."


def glossary() -> dict[str, object]:
    return {
        "reasons": _reasons(),
        "misses": _misses(),
        "endings": _ENDINGS,
        "failovers": _failovers(),
        "authors": causes.AUTHORS,
        "claudeCodeAgent": causes.CLAUDE_CODE_AGENT,
    }


def _reasons() -> dict[str, Note]:
    notes = {code: Note(why) for code, why in WHY.items()}
    for rule in RULE_NAMES:
        notes[rule] = Note(WHY[rule], _MENDED, f"Repaired {rule}", "repair")
        notes[f"observed:{rule}"] = Note(WHY[rule], _OBSERVED, f"Would repair {rule}", "repair")
    for cause in HEAL_CAUSES:
        why = WHY.get(f"healed-{cause}", "")
        notes[f"healed-{cause}"] = Note(why, _HEALED, f"Healed {cause}", "heal")
        notes[f"heal-failed-{cause}"] = Note(why, _NOT_HEALED, f"Could not heal {cause}", "heal")
    return notes


def _misses() -> dict[str, Note]:
    return {
        cause: Note(
            *usual,
            variants={author: causes.advice(cause, author).remedy for author in causes.AUTHORS},
            verdict=causes.VERDICTS[cause],
        )
        for cause, usual in causes.CAUSES.items()
    }


def _failovers() -> dict[str, Note]:
    """By cause, and also by the status that stands for one, since that is all that an attempt records."""
    notes = {cause: Note(*_FAILOVERS[cause]) for cause in FAILOVER_CAUSES}
    return notes | {str(status): notes[cause] for status in range(400, 600) if (cause := failover_cause(status, ""))}
