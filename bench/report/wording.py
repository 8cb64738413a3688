"""What each scenario's table shows, and what each of its columns means."""

from typing import NamedTuple

from bench.capacity import PACE_MS
from bench.meter import SAMPLES_BEYOND
from bench.sessions import PROMPTS


class Column(NamedTuple):
    key: str
    heading: str
    meaning: str
    role: str = "figure"  # `name` tells rows apart and `note` qualifies them; only figures are compared


class Section(NamedTuple):
    title: str
    method: str  # may name the fields of the run's load
    columns: tuple[Column, ...]


def _percentiles(what: str, prefix: str = "") -> tuple[Column, ...]:
    return (
        Column(f"{prefix}p50_ms", "Median ms", f"{what}: half took less."),
        Column(f"{prefix}p95_ms", "p95 ms", "95 in 100 took less."),
        Column(f"{prefix}p99_ms", "p99 ms", "99 in 100 took less."),
    )


BLANKS = (
    f"A percentile is shown only if at least {SAMPLES_BEYOND} samples lie above it: the median needs "
    f"{SAMPLES_BEYOND * 2} samples, p95 {SAMPLES_BEYOND * 20} and p99 {SAMPLES_BEYOND * 100:,}."
)
_SUBJECT = Column("subject", "Subject", "What stands between the agents and the upstream; direct is nothing.", "name")
_TURNS = Column("turns", "Turns", "The samples behind the row. A turn is one request and its whole answer.", "note")
_CPU = Column("cpu_ms", "CPU ms/turn", "Processor time of the subject's processes, the kernel's share included.")
_FIRST_BYTE = _percentiles("The wait for an answer's first byte")
_RESIDENT = Column("resident_mb", "Memory MB", "The subject's resident memory at the end.")
_LIMIT = Column(
    "limit",
    "Bench was the limit",
    "What ran short, other than the subject. The row's times then describe the bench as much as the subject.",
    "note",
)

SECTIONS = {
    "sessions": Section(
        "Damaged sessions that finish",
        f"Each session is {PROMPTS} prompts, each with thinking, a tool search, advice and a tool call. Part way, its "
        "history is damaged and stays so. The simulator, a strict stand-in for the API, accepts or refuses each "
        "request. These are kinds of damage that Seamline was built to repair; how often yours occur is not measured.",
        (
            _SUBJECT,
            Column("damage", "Damage", "What happens to the history.", "name"),
            Column("sessions", "Sessions", "How many were started.", "note"),
            Column("finished", "Finished", "How many had every request answered."),
        ),
    ),
    "capacity": Section(
        "Agents that one worker carries",
        f"Agents with {{transcript_kb}} KB transcripts stream without a break, an event every {PACE_MS} ms. Real "
        "agents also wait for tools and people, and cost less. The fleet grows until it is not carried.",
        (
            _SUBJECT,
            Column("agents", "Agents", "How many stream at once.", "name"),
            Column("events", "Events", "The samples behind the row.", "note"),
            Column("events_per_second", "Events/s", "How many reached the agents each second."),
            *_percentiles("An event's delay from the upstream to its agent", "event_"),
            Column("core_percent", "% of a core", "The subject's processor time."),
            Column("carried", "Carried", "Whether p99 was within the allowed delay, and the events kept up.", "note"),
            _LIMIT,
        ),
    ),
    "turn": Section(
        "The cost of a turn",
        "{agents} agents with growing {transcript_kb} KB transcripts get answers of {events} events, {pace_ms:g} ms "
        "apart. Each round starts the subject afresh, so first turns and new connections are included.",
        (
            _SUBJECT,
            _TURNS,
            _CPU,
            Column("cpu_range", "Range", "The cheapest and the dearest round. CPU ms/turn is their median.", "note"),
            Column("versus_nginx", "x nginx", "CPU as a multiple of nginx's, which relays bytes and reads none."),
            Column("versus_seamline", "x seamline", "CPU as a multiple of Seamline's on its plain route."),
            *_FIRST_BYTE,
            _RESIDENT,
            _LIMIT,
        ),
    ),
    "shares": Section(
        "What the ledger and the cache diagnosis cost",
        "The same load, on a Seamline that reads its threads' CPU clocks on the way into each feature and on the way "
        "out. The ledger's time includes pricing and its writer's thread. The parts and the whole come from one run.",
        (
            Column("part", "Part", "A feature, at its default settings.", "name"),
            _TURNS,
            _CPU._replace(meaning="Processor time spent in it, the kernel's share included."),
            Column("percent", "% of a turn", "Its share of all the time that Seamline used."),
        ),
    ),
    "latency": Section(
        "First byte at a fixed arrival rate",
        "{transcript_kb} KB requests arrive on a schedule. Each is timed from when it was due, so that no stall is "
        "hidden. The direct rows show how much of the time is the bench's own.",
        (
            _SUBJECT,
            Column("rate", "Requests/s", "The arrival rate.", "name"),
            _TURNS,
            _CPU,
            *_FIRST_BYTE,
            _LIMIT,
        ),
    ),
    "scaling": Section(
        "More workers",
        "{agents} agents for each worker take turns as fast as they can, with no pause between events. Each worker "
        "has its own generator and upstream process, so a fair test needs three cores for each. With fewer, only "
        "the spread over workers is sound: turns a second show the machine's limit, and processes that share a core "
        "each cost more.",
        (
            _SUBJECT,
            Column("workers", "Workers", "Seamline's processes on one port.", "name"),
            _TURNS,
            Column("turns_per_second", "Turns/s", "Whole turns each second, by all workers together."),
            _CPU,
            Column("busiest_percent", "Busiest worker %", "Its share of that time. An even spread is 100 / workers."),
            _LIMIT,
        ),
    ),
    "memory": Section(
        "Open streams",
        "More and more streams are held open, each after a {transcript_kb} KB request. Memory is read once at each "
        "step. Unless pause_turn is relay, Seamline keeps each request in case its turn is paused, up to a budget.",
        (
            _SUBJECT,
            Column("streams", "Streams", "How many are open.", "name"),
            _RESIDENT,
            Column("kb_each", "KB/stream", "The growth since the start, divided by the streams."),
        ),
    ),
    "size": Section(
        "Transcript size",
        "The first two turns of a conversation, with nothing else going on.",
        (
            _SUBJECT,
            Column("transcript_kb", "KB", "The transcript's size.", "name"),
            Column(
                "samples", "Conversations", "The samples behind the row. Times are those of the middle one.", "note"
            ),
            Column("first_turn_ms", "First turn ms", "The wait for the first byte, with a transcript never seen."),
            Column("next_turn_ms", "Next turn ms", "The same, one exchange later."),
            Column("peak_over_body", "Peak / body", "Memory's greatest growth, as a multiple of the request's size."),
        ),
    ),
    "ledger": Section(
        "Reading a large ledger",
        "Reports are asked of a SQLite ledger through the management API, while another client's stream is open.",
        (
            Column("query", "Query", "What is asked for.", "name"),
            Column("rows", "Rows", "The requests in the ledger.", "name"),
            Column("samples", "Samples", "How often it was asked.", "note"),
            Column("query_ms", "Answer ms", "The middle one's time."),
            Column("gap_ms", "Longest gap ms", "The longest pause in the other client's stream meanwhile."),
            Column("quiet_gap_ms", "With no query", "The same, with nothing asked: the machine's own noise."),
        ),
    ),
    "rush": Section(
        "A rush on one budget",
        "Agents that share a key take turns until each is told that its budget is spent. Every turn uses all that it "
        "reserved, which is the hardest case. The spend is counted from the answers, not from the ledger.",
        (
            Column("agents", "Agents", "How many rush at once.", "name"),
            Column("workers", "Workers", "Seamline's processes, which share the budget through the ledger.", "name"),
            _TURNS._replace(meaning="The turns that were answered."),
            Column("budget_usd", "Budget $", "What the key may spend.", "note"),
            Column("spent_usd", "Spent $", "What its turns cost.", "note"),
            Column("overshoot", "Overshoot", "The excess, in turns. Seamline promises at most one for each worker."),
        ),
    ),
}
