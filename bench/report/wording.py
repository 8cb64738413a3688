"""What each scenario's tables show, and what each column means."""

from typing import NamedTuple

from bench.meter import SAMPLES_BEYOND
from bench.sessions import PROMPTS

BLANKS = (
    f"A percentile is shown only if at least {SAMPLES_BEYOND} samples lie above it: the median needs "
    f"{SAMPLES_BEYOND * 2} samples, p95 {SAMPLES_BEYOND * 20} and p99 {SAMPLES_BEYOND * 100:,}."
)
# Each scenario's title and method.
SECTIONS = {
    "sessions": (
        "Damaged sessions that finish",
        f"Each session is {PROMPTS} prompts, each with thinking, a tool search, advice and a tool call. Part way, its "
        "history is damaged and stays so. The simulator, a strict stand-in for the API, accepts or refuses each "
        "request. These are kinds of damage that Seamline was built to repair; how often yours occur is not measured.",
    ),
    "capacity": ("Agents carried", "The fleet grows until its events are late, fall behind or over 1% of turns fail."),
    "turn": ("Turns", "Agents take one turn after another. First turns and new connections are included."),
    "latency": (
        "First byte at a fixed arrival rate",
        "Each request is timed from when it was due, so no stall hides. Whatever the options say, an answer is 20 "
        "events at once, and each rate runs for half of --seconds.",
    ),
    "replay": ("A replayed trace", "Each turn is sent at its time, with its size, and gets an event for each token."),
    "memory": ("Open streams", "More and more streams are held open, each after a request of full size."),
    "size": ("Transcript size", "The first two turns of a conversation, with nothing else going on."),
    "savings": ("Keeping caches warm", "A trace's pauses, sped up, against a provider that models the prompt cache."),
}


class Column(NamedTuple):
    key: str
    # A `name` tells rows apart, a `note` qualifies them, and `load` says what was run. The rest are figures, of which
    # `less` or `more` is better.
    role: str
    heading: str
    meaning: str


COLUMNS = [
    Column("subject", "name", "Subject", "What stands between the agents and the upstream; direct is nothing."),
    Column("damage", "name", "Damage", "What happens to the history."),
    Column("model", "name", "Model", "Whose list prices apply."),
    Column("agents", "name", "Agents", "How many work at once."),
    Column("rate", "name", "Rate asked", "Requests a second."),
    Column("streams", "name", "Streams", "How many are open."),
    Column("transcript_kb", "name", "KB", "The transcript's size."),
    Column("seconds", "load", "Seconds", "The time measured. For turns, it includes agents joining and leaving."),
    Column("requests", "load", "Requests", "Those that ended in that time, failed ones included."),
    Column("request_kb", "load", "Mean KB", "The size of an answered request."),
    Column("cached_percent", "load", "Cached %", "The share of prompt tokens that the provider read from its cache."),
    Column("events_each", "load", "Events/answer", "The mean."),
    Column("pace_ms", "load", "Pace ms", "The mean time between an answer's events."),
    Column("failures", "load", "Failures", "Requests with no whole answer, by status."),
    Column("turns", "note", "Turns", "The samples behind the row. A turn is one request and its whole answer."),
    Column("samples", "note", "Samples", "The samples behind the row. Times are those of the middle one."),
    Column("finished", "more", "Finished", "Sessions that had every request answered."),
    Column("turns_per_second", "more", "Turns/s", "Whole answers each second."),
    Column("events_per_second", "more", "Events/s", "Events that reached the agents each second."),
    Column("error_percent", "less", "Failed %", "Requests with no whole answer, refusals included."),
    Column("refused_percent", "less", "429 %", "Requests refused for a rate or a budget."),
    Column("p50_ms", "less", "First byte ms", "The median wait for an answer's first byte."),
    Column("p95_ms", "less", "First byte p95", "95 in 100 took less."),
    Column("p99_ms", "less", "First byte p99", "99 in 100 took less."),
    Column("event_p50_ms", "less", "Delay ms", "An event's median delay from the upstream to its agent."),
    Column("event_p95_ms", "less", "Delay p95", "95 in 100 took less."),
    Column("event_p99_ms", "less", "Delay p99", "99 in 100 took less."),
    Column("cpu_ms", "less", "CPU ms/turn", "Processor time of the subject's processes, the kernel's share included."),
    Column("cpu_range", "note", "Range", "The cheapest and the dearest round. CPU ms/turn is their median."),
    Column("versus_nginx", "less", "x nginx", "CPU as a multiple of nginx's, which relays bytes and reads none."),
    Column("core_percent", "less", "% of a core", "The subject's processor time."),
    Column("resident_mb", "less", "Memory MB", "The subject's resident memory at the end."),
    Column("kb_each", "less", "KB/stream", "The growth since the start, divided by the streams."),
    Column("first_turn_ms", "less", "First turn ms", "The wait for the first byte, with a transcript never seen."),
    Column("next_turn_ms", "less", "Next turn ms", "The same, one exchange later."),
    Column("peak_over_body", "less", "Peak / body", "Memory's greatest growth, as a multiple of the request's size."),
    Column("renewals", "note", "Renewals", "How many the provider got."),
    Column("off_usd", "note", "Bill, off $", "The provider's bill with keep_warm off."),
    Column("on_usd", "less", "Bill, on $", "With keep_warm on, renewals included."),
    Column("saved_usd", "more", "Saved $", "The difference."),
    Column("saved_percent", "more", "Saved %", "As a share of the first bill."),
    Column("claimed_usd", "note", "Claimed $", "The saving by Seamline's own account, in /api/savings."),
    Column("carried", "note", "Carried", "Whether the delay's p99 was within what is allowed, and the turns kept up."),
    Column("unlike", "load", "Unlike the load asked for", "How what was run differs from the options."),
    Column("limit", "load", "Bench was the limit", "What ran short. The times then describe the bench too."),
]
