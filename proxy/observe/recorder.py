"""The one step that every request's outcome reaches: metrics, the log, the ledger, captures and spans."""

import asyncio
import contextlib
import importlib.util
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from proxy.config.schema import Config
from proxy.messages.wire.splice import encode
from proxy.money.ledger.ledger import Ledger
from proxy.money.ledger.rows import Row
from proxy.money.ledger.savings_report import KEEP_WARM, MARKERS
from proxy.money.ledger.store import Store
from proxy.money.ledger.writing import extended
from proxy.money.prices import Prices
from proxy.money.units import clean, dollars, micros
from proxy.observe.captures import Captures, check_folder
from proxy.observe.entry import Entry, entry_of
from proxy.observe.log import Log
from proxy.observe.metrics import Metrics
from proxy.observe.record import Record
from proxy.observe.redact import upstream_error

if TYPE_CHECKING:
    from proxy.observe.spans import Spans

_LARGEST_BATCH = 128
_MOST_UNPRICED = 100
_BUSY = (429, 529)  # these come in floods


def check_at_start(config: Config, environ: Mapping[str, str]) -> list[str]:
    """Try the capture folder, the ledger and tracing. Raises `ConfigError`, and returns mere warnings."""
    check_folder(config)
    warnings = []
    if problem := Store(str(config.server.ledger)).check():
        warnings.append(f"The ledger is out of reach, so its rows will wait: {problem}")
    if _wants_spans(environ) and (problem := _cannot_trace(environ)):
        warnings.append(f"No spans are sent: {problem}")
    elif _wants_spans(environ) and _protocol(environ) == "http/json":
        warnings.append("Spans are sent as http/protobuf, since the OpenTelemetry SDK has no http/json.")
    return warnings


def _wants_spans(environ: Mapping[str, str]) -> bool:
    exporters = environ.get("OTEL_TRACES_EXPORTER", "").lower()
    endpoint = environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    is_disabled = environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return not is_disabled and ("otlp" in exporters if exporters else bool(endpoint))


def _protocol(environ: Mapping[str, str]) -> str | None:
    return environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")


def _cannot_trace(environ: Mapping[str, str]) -> str | None:
    """Why no spans can be sent. That stops no start, since the variables may be meant for another program."""
    if (protocol := _protocol(environ)) and not protocol.startswith("http/"):
        return "Seamline speaks OTLP over HTTP. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf."
    with contextlib.suppress(ImportError):
        if importlib.util.find_spec("opentelemetry.exporter.otlp.proto.http"):
            return None
    return "they need the otel extra. In the checkout, run: pip install '.[otel]'"


class Recorder:
    """Metrics, log lines and spans go in small batches. A reader of metrics calls `flush` first."""

    def __init__(self, metrics: Metrics, log: Log, config: Config, environ: Mapping[str, str]) -> None:
        self.metrics, self.log = metrics, log
        self._environ = environ
        self.ledger = Ledger(Store(str(config.server.ledger)), self, config.server.ledger_days)
        self._is_shared = config.server.workers > 1 or self.ledger.store.is_postgres
        # A scrape can flush only its own worker's batch, so with several the batches are shorter.
        self._batch_seconds = 0.02 if config.server.workers > 1 else 0.4
        self._captures = Captures(config, log)
        self._spans: Spans | None = None
        self._waiting: list[tuple[Record, Entry, bytes]] = []
        self._unpriced: set[str] = set()
        self._stock_errors: set[str] = set()

    def use(self, config: Config, prices: Prices) -> None:
        self._config = self._captures.config = config
        self._prices = prices
        self.ledger.days = config.server.ledger_days

    @contextlib.asynccontextmanager
    async def running(
        self, start: Callable[[Callable[[], Awaitable[None]]], "asyncio.Task[None]"]
    ) -> AsyncIterator[None]:
        """Run the ledger, the captures and the spans, and finish them at the end. `start` runs a background task."""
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
            await asyncio.sleep(0)  # a renewal that was just cancelled still leaves its row

    def _start_spans(self) -> "Spans | None":
        if not _wants_spans(self._environ) or _cannot_trace(self._environ):
            return None
        from proxy.observe.spans import Spans

        try:
            return Spans(self._environ)
        except Exception as error:  # the SDK has no one type for a setting that it refuses
            self.log.event("warning", "No spans are sent: an OTEL_ variable is wrong", problem=str(error)[:200])
            return None

    def finish(self, record: Record, *, has_budget: bool) -> None:
        """Record a finished request. Its row enters the ledger's queue now, so that no dollar waits in the batch."""
        record.seconds = time.monotonic() - record.started
        try:
            error, capture = self._refusal(record) if record.upstream_error else (None, "")
            entry = entry_of(record, capture)
            line = encode(entry)
            # The log gets none of the upstream's words, in case a quote of the prompt is left in them.
            row = self._row(record, entry, extended(line, {"upstreamError": error}) if error else line)
        except Exception as fault:
            self.fault("other", fault)
            self.dropped(1)
            return
        row.can_wait = self._is_shared and not has_budget
        self.ledger.add(row)
        if record.bill.guessed:
            self._name_unpriced(record.bill.guessed)
        if not self._waiting:
            asyncio.get_running_loop().call_later(self._batch_seconds, self.flush)
        self._waiting.append((record, entry, line))
        if len(self._waiting) == _LARGEST_BATCH:
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        if not self._waiting:
            return
        (records, entries, lines), self._waiting = zip(*self._waiting, strict=True), []
        self.metrics.observe(records)
        self.log.requests(entries, list(lines))
        if self._spans is not None:
            self._spans.add(records, self._config)

    def _refusal(self, record: Record) -> tuple[dict[str, str], str]:
        """The upstream's error as the row keeps it, and the path of the request's capture."""
        envelope, body = record.upstream_error, record.refused_body
        record.upstream_error, record.refused_body = b"", None
        is_captured = _was_invalid(record) and not record.is_renewal  # whose body stays in memory only
        capture = self._captures.add(record.id, body, record.key) if is_captured and body else None
        return upstream_error(envelope, body, self._stock_errors if record.status in _BUSY else None), capture or ""

    def _row(self, record: Record, entry: Entry, line: bytes) -> Row:
        for one in reversed(record.bill.passes):
            if one.role == "executor":
                provider, model, is_own = one.provider, one.model, one.is_own
                break
        else:
            asked = record.attempts[-1].model if record.attempts else record.model
            provider, model, is_own = record.provider, asked and self._prices.known_name(asked), False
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
            record.bill,
            [clean(attempt.request_id) for attempt in record.attempts if attempt.request_id],
            record.counts,
            line,
            record.fingerprint,
            record.first_byte,
            entry.reasons,
            entry.path,
            record.is_renewal,
            record.is_side_call,
            record.note,
        )

    def _name_unpriced(self, models: Sequence[str]) -> None:
        for model in models:
            if model not in self._unpriced and len(self._unpriced) < _MOST_UNPRICED:
                self._unpriced.add(model)
                problem = "A model has no price, so its cost is a guess. Add it under [prices]"
                self.log.event("warning", problem, model=model)

    def fault(self, stage: str, error: BaseException) -> None:
        self.metrics.count("faults", (stage,))
        self.log.fault(stage, error)

    def written(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if miss := row.miss:
                self.metrics.count("cache_misses", (miss.cause, miss.by))
                self.metrics.count("cache_lost_usd", (miss.cause, miss.by), dollars(miss.lost))
            if row.saved_by_renewals or row.saved_by_markers:
                self.metrics.count("cache_saved_usd", (KEEP_WARM,), dollars(row.saved_by_renewals))
                self.metrics.count("cache_saved_usd", (MARKERS,), dollars(row.saved_by_markers))

    def dropped(self, count: int) -> None:
        self.metrics.count("ledger_dropped", (), count)

    def trouble(self, problem: str | None) -> None:
        if problem is None:
            self.log.event("info", "The ledger is taking rows again")
        else:
            self.log.event("error", "The ledger takes no rows; requests go on", problem=problem)


def _was_invalid(record: Record) -> bool:
    return record.status == 400 or any(attempt.status == 400 for attempt in record.attempts[-1:])
