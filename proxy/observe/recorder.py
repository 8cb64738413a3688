"""The one step that every request's outcome reaches: metrics, the log, the ledger, captures and spans."""

import asyncio
import contextlib
import importlib.util
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from proxy.config.schema import Config
from proxy.messages.wire.splice import encode
from proxy.money.bills import Bill, bill
from proxy.money.ledger.ledger import Ledger
from proxy.money.ledger.recent_turns import RecentTurns
from proxy.money.ledger.rows import Row, clean
from proxy.money.ledger.store import Store
from proxy.money.ledger.writing import extended
from proxy.money.prices import Prices, built_in
from proxy.money.units import dollars, micros
from proxy.observe.captures import Captures, check_folder
from proxy.observe.entry import Entry, entry_of
from proxy.observe.log import Log
from proxy.observe.metrics import OTHER, Metrics
from proxy.observe.record import Record
from proxy.observe.redact import upstream_error

if TYPE_CHECKING:
    from proxy.observe.spans import Spans

_LARGEST_BATCH = 128
_MOST_UNPRICED = 100
_BUSY = (429, 529)  # these come in floods, and quote nothing


def check_at_start(config: Config, folder: Path, environ: Mapping[str, str]) -> list[str]:
    """Before any worker starts. Raises `ConfigError`, and returns what only deserves a warning."""
    check_folder(config)
    warnings = []
    if problem := Store.at(config.server.ledger, folder).check():
        warnings.append(f"The ledger is out of reach, so its rows will wait: {problem}")
    if _wants_spans(environ) and (problem := _cannot_trace(environ)):
        warnings.append(f"No spans are sent: {problem}")
    return warnings


def _wants_spans(environ: Mapping[str, str]) -> bool:
    exporters = environ.get("OTEL_TRACES_EXPORTER", "").lower()
    endpoint = environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    is_disabled = environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return not is_disabled and ("otlp" in exporters if exporters else bool(endpoint))


def _cannot_trace(environ: Mapping[str, str]) -> str | None:
    """No reason to refuse to start: the variables may be meant for another program."""
    protocol = environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol and not protocol.startswith("http/"):
        return "Seamline speaks OTLP over HTTP. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf."
    with contextlib.suppress(ImportError):
        if importlib.util.find_spec("opentelemetry.exporter.otlp.proto.http"):
            return None
    return "they need the otel extra. In the checkout, run: pip install '.[otel]'"


class Recorder:
    """Works in small batches, off the path of any response. Readers call `flush` first."""

    def __init__(self, metrics: Metrics, log: Log, config: Config, folder: Path, environ: Mapping[str, str]) -> None:
        self.metrics, self.log = metrics, log
        self._environ = environ
        self.ledger = Ledger(Store.at(config.server.ledger, folder), self, config.server.ledger_days)
        self.ledger.hooks.append(RecentTurns())
        self._is_shared = config.server.workers > 1 or self.ledger.store.is_postgres
        # A scrape can flush only its own worker's batch, so with several the batches are shorter.
        self._batch_seconds = 0.02 if config.server.workers > 1 else 0.4
        self._captures = Captures(config, log)
        self._spans: Spans | None = None
        self._waiting: list[Record] = []
        self._refusals: dict[str, tuple[dict[str, str], str]] = {}  # the upstream's error and the capture, by id
        self._unpriced: set[str] = set()
        self.use(config)

    def use(self, config: Config) -> None:
        self.flush()
        self._config = self._captures.config = config
        self.prices = Prices(config)
        self.ledger.days = config.server.ledger_days
        self._budgeted = {name for name, key in config.keys.items() if key.has_budget}

    @contextlib.asynccontextmanager
    async def running(
        self, start: Callable[[Callable[[], Awaitable[None]]], "asyncio.Task[None]"]
    ) -> AsyncIterator[None]:
        """`start` runs a background task."""
        async with contextlib.AsyncExitStack() as stack:
            self._spans = self._start_spans()
            if self._spans is not None:
                stack.push_async_callback(self._spans.close)
            stack.callback(start(self._captures.run).cancel)
            stack.push_async_callback(self._captures.finish)
            stack.push_async_callback(self.ledger.close)
            stack.callback(start(self.ledger.run).cancel)
            stack.callback(self.flush)
            yield

    def _start_spans(self) -> "Spans | None":
        if not _wants_spans(self._environ) or _cannot_trace(self._environ):
            return None
        from proxy.observe.spans import Spans

        try:
            return Spans(self._environ)
        except Exception as error:  # the SDK has no one type for a setting that it refuses
            self.log.event("warning", "No spans are sent: an OTEL_ variable is wrong", problem=str(error)[:200])
            return None

    def bill(self, record: Record) -> Bill:
        return bill(self.prices, record.spends)

    def finish(self, record: Record) -> None:
        record.seconds = time.monotonic() - record.started
        if record.upstream_error:
            body = None if record.status in _BUSY else record.refused_body
            capture = self._captures.add(record.id, body) if body and _was_invalid(record) else None
            self._refusals[record.id] = upstream_error(record.upstream_error, body), capture or ""
        record.upstream_error, record.refused_body = b"", None
        if not self._waiting:
            asyncio.get_running_loop().call_later(self._batch_seconds, self.flush)
        self._waiting.append(record)
        if len(self._waiting) == _LARGEST_BATCH:
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        records, self._waiting = self._waiting, []
        if not records:
            return
        billed, entries, lines, rows = [], [], [], []
        for record in records:
            try:
                error, capture = self._refusals.pop(record.id, (None, ""))
                total = bill(self.prices, record.spends)
                entry = entry_of(record, total, capture)
                line = encode(entry)
                # The log gets none of the upstream's words, in case a quote of the prompt is left in them.
                rows.append(
                    self._row(record, total, entry, extended(line, {"upstreamError": error}) if error else line)
                )
            except Exception as fault:  # one request's oddity must not cost the others their rows
                self.fault("other", fault)
                self.dropped(1)
                continue
            billed.append((record, total))
            entries.append(entry)
            lines.append(line)
        self.ledger.add(rows)
        self.metrics.observe([(record, entry.usage) for (record, _), entry in zip(billed, entries, strict=True)])
        self._count_costs(billed)
        self.log.requests(entries, lines)
        if self._spans is not None:
            self._spans.add(billed, self._config, self.prices)

    def _row(self, record: Record, total: Bill, entry: Entry, line: bytes) -> Row:
        for charge in reversed(total.charges):
            if charge.role == "executor":
                provider, model, is_own = charge.provider, charge.model, charge.is_own
                break
        else:
            asked = record.attempts[-1].model if record.attempts else record.model
            provider, model, is_own = record.provider, asked and self.prices.known_name(asked), False
        return Row(
            micros(record.time),
            record.id,
            record.key,
            record.team,
            entry.session,
            entry.agent,
            record.outcome,
            record.status,
            provider,
            model,
            is_own,
            total.charges,
            [clean(attempt.request_id) for attempt in record.attempts if attempt.request_id],
            record.counts,
            line,
            record.fingerprint,
            record.spends,
            record.first_byte,
            self.prices,
            can_wait=self._is_shared and record.key not in self._budgeted,
        )

    def _count_costs(self, billed: Sequence[tuple[Record, Bill]]) -> None:
        costs: Counter[tuple[str, str, str]] = Counter()
        for record, total in billed:
            for charge in total.charges:
                costs[record.key, charge.provider, charge.model] += charge.cost
            for model in total.unpriced:
                if model not in self._unpriced and len(self._unpriced) < _MOST_UNPRICED:
                    self._unpriced.add(model)
                    problem = f"A model has no price, and is priced as {built_in().unknown}. Add it under [prices]"
                    self.log.event("warning", problem, model=model)
        for (key, provider, model), cost in costs.items():
            self.metrics.count("cost_usd", (key or OTHER, provider, self.metrics.model_label(model)), dollars(cost))

    def fault(self, stage: str, error: BaseException) -> None:
        self.metrics.count("faults", (stage,))
        self.log.fault(stage, error)

    def written(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if miss := row.miss:
                self.metrics.count("cache_misses", (miss.cause, miss.by))
                self.metrics.count("cache_lost_usd", (miss.cause, miss.by), dollars(miss.lost))

    def dropped(self, count: int) -> None:
        self.metrics.count("ledger_dropped", (), count)

    def trouble(self, problem: str | None) -> None:
        if problem is None:
            self.log.event("info", "The ledger is taking rows again")
        else:
            self.log.event("error", "The ledger takes no rows; requests go on", problem=problem)


def _was_invalid(record: Record) -> bool:
    return record.status == 400 or any(attempt.status == 400 for attempt in record.attempts[-1:])
