"""The Prometheus metrics. Labels come from the config and from closed lists, so their number is bounded."""

import contextlib
import os
import tempfile
from collections import Counter as Tally
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, product
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, multiprocess, values

from proxy.config.schema import Config
from proxy.messages.reasons import ADVISOR_DECISIONS
from proxy.messages.repairs.rules import RULE_NAMES
from proxy.messages.stream.pairing import EXCHANGE_OUTCOMES
from proxy.money.cache import causes
from proxy.money.units import dollars
from proxy.money.usage import Pass
from proxy.observe import record as labels
from proxy.observe.latency import WAITS, Latency
from proxy.observe.record import Record
from proxy.observe.vitals import Vitals
from proxy.routing.providers.formats import HEAL_CAUSES

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
OTHER = "other"
_MOST_MODELS = 100
# Some upstreams echo any name. Those that neither the config nor the price table knows get only part of the room.
_MOST_UNLISTED, _MOST_UNLISTED_EACH = 60, 20
_FOLDER = "metrics"  # The files need their own folder, since the library reads every .db file in it.
_FILE_BYTES = 256 * 1024  # more than a worker's files need at the start
_CONFIGURED = ("<provider>",)  # stands for the names in the config
# Series that name a key are kept in files of their own, which a plain scrape need not read. The library has one file
# for each kind of metric, so a key's counters are stored as gauges that add up, and no other gauge has these modes.
_FILES_BY_KEY = ("gauge_sum_", "gauge_livemostrecent_")
_BY_CAUSE: dict[str, Iterable[str]] = {"cause": causes.CAUSES, "by": causes.CULPRITS}
_BY_RULE: dict[str, Iterable[str]] = {"rule": RULE_NAMES, "applied": ("true", "false")}
_COUNTERS: dict[str, tuple[str, dict[str, Iterable[str]]]] = {
    "requests": ("Client requests.", {"provider": _CONFIGURED, "lane": labels.LANES, "outcome": labels.OUTCOMES}),
    "bodies": ("Request bodies sent, once per target.", {"body": labels.BODIES}),
    "repairs": ("Requests in which a rule found damage.", _BY_RULE),
    "repaired_blocks": ("Blocks that a rule touched.", _BY_RULE),
    "heals": ("Resends after an upstream's 400.", {"cause": HEAL_CAUSES, "outcome": labels.HEAL_OUTCOMES}),
    "advisor_decisions": ("Advisor decisions, once per target.", {"decision": ADVISOR_DECISIONS}),
    "advisor_exchanges": ("Advisor exchanges in responses.", {"outcome": EXCHANGE_OUTCOMES}),
    "advisor_failures": (
        "Consultations of Seamline's own Advisor that gave no advice.",
        {"provider": _CONFIGURED, "cause": labels.ADVISOR_FAILURES},
    ),
    "failovers": ("Targets given up for the next.", {"provider": _CONFIGURED, "cause": labels.FAILOVER_CAUSES}),
    "pauses": ("Paused turns that the proxy meant to continue.", {"outcome": labels.PAUSE_OUTCOMES}),
    "outline_cache": ("Large requests, by whether their last turn was at hand.", {"outcome": ("hit", "miss")}),
    "tool_search": ("Requests whose tools were deferred or expanded.", {"action": ("injected", "expanded")}),
    "deferred_tokens_estimated": ("An estimate of the tokens in tool definitions that Seamline deferred.", {}),
    "renewals": ("Requests sent to keep a cache warm.", {"outcome": ("read", "wrote", "failed")}),
    "renewal_cost_usd": ("Dollars that renewals cost.", {}),
    "cache_saved_usd": ("Dollars saved, before the cost of renewals.", {"lever": ("keep-warm", "markers")}),
    "faults": ("Bugs in the proxy that were caught.", {"stage": labels.FAULT_STAGES}),
    "config_reloads": ("Config reloads, in each worker.", {"outcome": ("ok", "failed")}),
    "task_restarts": ("Background tasks that died and were started again.", {}),
    "log_dropped": ("Log lines dropped because nothing read them.", {}),
    "ledger_dropped": ("Ledger rows dropped because the store took none.", {}),
    "cost_usd": ("Dollars spent.", {"key": (OTHER,), "provider": _CONFIGURED, "model": (OTHER,)}),
    "limited": ("Requests refused by a key's limit.", {"key": (OTHER,), "limit": labels.LIMITS}),
    "cache_misses": ("Turns that missed the prompt cache.", _BY_CAUSE),
    "cache_lost_usd": ("Dollars that those misses cost.", _BY_CAUSE),
    "tokens": (
        "Tokens, as upstreams report them.",
        {
            "provider": _CONFIGURED,
            "model": (OTHER,),
            "role": ("executor", "advisor"),
            "kind": labels.TOKEN_KINDS,
        },
    ),
}
_BY_KEY = [name for name, (_, choices) in _COUNTERS.items() if "key" in choices]  # `key` is their first label
_OUTCOME_OF, _COUNTS_OF = attrgetter("provider", "lane", "outcome"), attrgetter("counts")
_AMOUNTS_OF = attrgetter(*labels.TOKEN_KINDS, "cost")


class _Page(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    def __init__(self, shared: Path | None = None, worker: int = 0) -> None:
        """Workers keep their values in files under `shared`. A restarted one carries on from its predecessor's."""
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        shared = shared and shared / _FOLDER
        self._shared = shared if shared is not None and _has_room(shared) else None
        self.is_partial = shared is not None and self._shared is None  # it shows this worker alone
        if self._shared is None:
            values.ValueClass = values.MutexValue
        else:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(shared)
            values.ValueClass = values.MultiProcessValue(lambda: worker)  # type: ignore[no-untyped-call]
        registry = self._registry = CollectorRegistry()
        self._counters = {
            name: Counter(f"seamline_{name}_total", text, list(choices), registry=registry)
            for name, (text, choices) in _COUNTERS.items()
        }
        by_key = self._registry_by_key = CollectorRegistry()
        self._counters_by_key = {
            name: Gauge(f"seamline_{name}_total", text, list(choices), registry=by_key, multiprocess_mode="sum")
            for name, (text, choices) in _COUNTERS.items()
            if name in _BY_KEY
        }
        self._children: dict[tuple[str, tuple[str, ...]], tuple[Counter | Gauge, ...]] = {}
        self._providers: tuple[str, ...] = (OTHER,)
        self._started_keys: set[str] = set()
        self._models: set[str] = set()
        self._listed: set[str] = set()
        self._unlisted: list[int] = []  # for each such name, the caller who brought it
        self._spenders: set[tuple[str, str, str]] = set()
        self.latency, self.vitals = Latency(registry), Vitals(registry)

        def total(name: str, text: str, *label_names: str) -> Gauge:
            return Gauge(f"seamline_{name}", text, label_names, registry=registry, multiprocess_mode="livesum")

        self.open_streams = total("open_streams", "Requests under way.")
        self.tasks = total("tasks", "Tasks on the event loops.")
        held_bytes = total("held_bytes", "Bytes of requests and answers in memory.", "budget")
        self.held_bytes = {budget: held_bytes.labels(budget) for budget in ("in_flight", "kept", "outlines", "warm")}
        self._state_disconnected = total("state_disconnected", "Workers that cannot use the shared state.")
        self.queue_waiting = total(
            "queue_waiting", "Requests that wait for a provider's limit.", "provider", "priority"
        )
        self.queue_seconds = Histogram(
            "seamline_queue_seconds",
            "How long a request that had to wait did so.",
            ["provider", "priority"],
            buckets=WAITS,
            registry=registry,
        )
        self.headroom = Gauge(
            "seamline_provider_headroom_ratio",
            "What a provider says is left of one of its limits.",
            ["provider", "model", "limit"],
            registry=registry,
            multiprocess_mode="mostrecent",
        )
        self._unshared: set[str] = set()
        self.budget_remaining = Gauge(
            "seamline_budget_remaining_usd",
            "What is left of a key's budget, or of a team's as team:NAME.",
            ["key"],
            registry=by_key,
            multiprocess_mode="livemostrecent",
        )
        self.budget = Gauge(
            "seamline_budget_usd",
            "A key's budget, or a team's as team:NAME.",
            ["key"],
            registry=by_key,
            multiprocess_mode="livemostrecent",
        )

    def use(self, config: Config, priced: Iterable[str]) -> None:
        """Start series at zero, since a rate misses the first event of a new one. `observe` starts each key's."""
        targets = [
            config.advisor.model or "",
            *(target for combo in config.combos.values() for target in combo.targets),
        ]
        self._listed = {*priced, *config.prices, *targets, *(target.partition("/")[2] for target in targets)}
        self._providers = (*config.providers, OTHER)
        self._started_keys = {""}
        for name in _COUNTERS:
            self._start_series(name)
        self.latency.start_series(config.providers)
        queued = [name for name, provider in config.providers.items() if provider.queue_seconds]
        with contextlib.suppress(OSError):  # the file cannot grow
            for line in product(queued, ("normal", "low")):
                self.queue_waiting.labels(*line)
                self.queue_seconds.labels(*line)

    def _start_series(self, name: str, key: str = OTHER) -> None:
        choices = [
            (key,) if label == "key" else self._providers if choice is _CONFIGURED else choice
            for label, choice in _COUNTERS[name][1].items()
        ]
        for combination in product(*choices):
            self.count(name, combination, 0)

    def note_sharing(self, part: str, *, is_failing: bool) -> None:
        """Count this worker as disconnected while any part of what it shares through Redis is failing."""
        self._unshared = self._unshared | {part} if is_failing else self._unshared - {part}
        self._state_disconnected.set(bool(self._unshared))

    def count(self, name: str, label_values: tuple[str, ...], amount: float = 1) -> None:
        children = self._children.get((name, label_values))
        if children is None:
            try:
                children = self._children[name, label_values] = self._series(name, label_values)
            except OSError:  # the file cannot grow
                return
        for child in children:
            child.inc(amount)

    def _series(self, name: str, label_values: tuple[str, ...]) -> tuple[Counter | Gauge, ...]:
        """What one count adds to. A key's also adds to the sum over all keys, which a plain scrape shows."""
        counter = self._counters[name]
        if name in _BY_KEY:
            return counter.labels(OTHER, *label_values[1:]), self._counters_by_key[name].labels(*label_values)
        return (counter.labels(*label_values) if label_values else counter,)

    def observe(self, records: Sequence[Record]) -> None:
        """A batch is added up first, since each increment of a counter takes a lock."""
        key_labels = {record.key: record.key_label or record.key for record in records}
        for key in set(key_labels.values()) - self._started_keys:
            self._started_keys.add(key)
            for name in _BY_KEY:
                self._start_series(name, key)
        asked = [record for record in records if not record.is_renewal]
        for (provider, lane, outcome), times in Tally(map(_OUTCOME_OF, asked)).items():
            self.count("requests", (provider or OTHER, lane, outcome), times)
        for (name, label_values, amount), times in Tally(chain.from_iterable(map(_COUNTS_OF, records))).items():
            if name in _BY_KEY:
                label_values = key_labels.get(label_values[0]) or label_values[0], *label_values[1:]
            self.count(name, label_values, amount * times)
        passes: dict[tuple[int, str, str, str, str], list[Pass]] = defaultdict(list)
        for record in records:
            for one in record.bill.passes:
                passes[record.owner, record.key_label or record.key, one.provider, one.model, one.role].append(one)
        for spender, alike in passes.items():
            self._count_passes(*spender, alike)
        self.latency.observe(asked)

    def _count_passes(self, owner: int, key: str, provider: str, model: str, role: str, passes: list[Pass]) -> None:
        *tokens, cost = map(sum, zip(*map(_AMOUNTS_OF, passes), strict=True))
        if (provider, model, role) not in self._spenders and any(tokens):
            self._admit(owner, provider, model, role)
        model = model if model in self._models else OTHER
        for kind, amount in zip(labels.TOKEN_KINDS, tokens, strict=True):
            if amount:
                self.count("tokens", (provider, model, role, kind), amount)
        self.count("cost_usd", (key or OTHER, provider, model), dollars(cost))

    def _admit(self, owner: int, provider: str, model: str, role: str) -> None:
        """Start a model's token series together, while there is room for another name."""
        if model not in self._models:
            is_listed, unlisted = model in self._listed, self._unlisted
            has_share = len(unlisted) < _MOST_UNLISTED and unlisted.count(owner) < _MOST_UNLISTED_EACH
            if not model or len(self._models) >= _MOST_MODELS or not (is_listed or has_share):
                return
            unlisted += [] if is_listed else [owner]
        self._models.add(model)
        self._spenders.add((provider, model, role))
        for kind in labels.TOKEN_KINDS:
            self.count("tokens", (provider, model, role, kind), 0)

    def render(self, *, by_key: bool = True) -> bytes:
        """Without `by_key` the page names no key: counters are summed under `other`, and budgets are left out."""
        families = {family.name: family for family in self._collect(by_key=False)}
        for family in self._collect(by_key=True) if by_key else ():
            if (name := family.name.removesuffix("_total")) != family.name:
                family.name, family.type = name, "counter"
            families[name] = family
        return prometheus_client.generate_latest(_Page(list(families.values())))

    def _collect(self, *, by_key: bool) -> list[Metric]:
        if self._shared is not None:
            with contextlib.suppress(OSError, ValueError):  # with the files gone, this worker's own are still right
                files = [str(f) for f in self._shared.glob("*.db") if f.name.startswith(_FILES_BY_KEY) == by_key]
                if families := list(multiprocess.MultiProcessCollector.merge(files)):  # type: ignore[no-untyped-call]
                    return families
        return list((self._registry_by_key if by_key else self._registry).collect())


def _has_room(folder: Path) -> bool:
    """Whether the metrics' files fit. They are mapped into memory, where a full disk would end the process."""
    try:
        for path in folder.parent, folder:
            path.mkdir(0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_FILE_BYTES))
    except OSError:
        return False
    return True


def forget_worker(shared: Path, worker: int) -> None:
    """Take a dead worker out of the gauges. Its counters stay."""
    with contextlib.suppress(OSError):
        multiprocess.mark_process_dead(worker, str(shared / _FOLDER))  # type: ignore[no-untyped-call]
