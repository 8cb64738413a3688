"""OpenTelemetry: a span for each request and a child for each attempt. Imported only when tracing is on."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy import __version__
from proxy.config.schema import Config
from proxy.config.urls import parse_url
from proxy.messages.stream.message import as_object
from proxy.money.bills import Bill, bill
from proxy.money.ledger.rows import LONGEST_MODEL, clean
from proxy.money.prices import Prices, count
from proxy.money.units import dollars
from proxy.observe.record import Attempt, Record

_MOST_WAITING_BATCHES = 64
_ROUNDING = 2e-5  # of an attempt's start and length, in seconds
_VENDORS = {"anthropic": "anthropic", "bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai"}
Attributes = dict[str, Any]


class Spans:
    """Spans are made from finished records, on a thread: the SDK takes longer for one than a small request does."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        is_named = environ.get("OTEL_SERVICE_NAME") or "service.name=" in environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        resource = Resource.create(
            {"service.version": __version__} | ({} if is_named else {"service.name": "seamline"})
        )
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("seamline", __version__)
        self._thread = ThreadPoolExecutor(1, "spans")
        self._waiting: set[asyncio.Future[None]] = set()

    def add(self, billed: Sequence[tuple[Record, Bill]], config: Config, prices: Prices) -> None:
        if len(self._waiting) < _MOST_WAITING_BATCHES:
            made = asyncio.get_running_loop().run_in_executor(self._thread, self._make, billed, config, prices)
            self._waiting.add(made)
            made.add_done_callback(self._waiting.discard)

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._provider.shutdown)
        self._thread.shutdown()

    def _make(self, billed: Sequence[tuple[Record, Bill]], config: Config, prices: Prices) -> None:
        for record, total in billed:
            caller = TraceContextTextMapPropagator().extract({"traceparent": record.traceparent[:200]})
            start = int(record.time * 1e9)
            name = record.path if record.path in ("/v1/messages", "/v1/messages/count_tokens") else "other"
            request = self._tracer.start_span(name, caller, SpanKind.SERVER, start_time=start)
            if request.is_recording():
                _describe(request, _of_request(record, total))
                for number, attempt in enumerate(record.attempts):
                    attributes = _of_attempt(record, attempt, config) | _of_answer(record, number, prices)
                    began = start + int(attempt.at_ms * 1e6)
                    name = f"{attributes['gen_ai.operation.name']} {attributes['gen_ai.request.model']}"
                    child = self._tracer.start_span(
                        name, set_span_in_context(request), SpanKind.CLIENT, start_time=began
                    )
                    _describe(child, attributes)
                    child.end(began + int(attempt.ms * 1e6))
            request.end(start + int(record.seconds * 1e9))


def _describe(span: Any, attributes: Attributes) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value not in (None, "", ())})
    if attributes["error.type"]:
        span.set_status(StatusCode.ERROR)


def _of_request(record: Record, total: Bill) -> Attributes:
    """Tokens are on the attempts alone, so that a sum over a trace counts them once."""
    return {
        "url.path": clean(record.path),
        "http.response.status_code": record.status or None,
        "client.address": clean(record.address),
        "user_agent.original": clean(record.user_agent),
        "error.type": None if record.outcome in ("ok", "cancelled") else record.outcome,
        "gen_ai.request.model": clean(record.model, LONGEST_MODEL),
        "gen_ai.conversation.id": clean(record.session),
        "gen_ai.agent.id": clean(record.agent),
        "seamline.request.id": record.id,
        "seamline.key": record.key,
        "seamline.team": record.team,
        "seamline.outcome": record.outcome,
        "seamline.reasons": tuple(dict.fromkeys(record.reasons)),
        "seamline.cost_usd": dollars(total.cost),
    }


def _of_attempt(record: Record, attempt: Attempt, config: Config) -> Attributes:
    provider = config.providers.get(attempt.provider)
    origin = parse_url(provider.base_url).origin if provider and provider.base_url else None
    return {
        "gen_ai.operation.name": "count_tokens" if record.path.endswith("/count_tokens") else "chat",
        "gen_ai.provider.name": provider and _VENDORS.get(provider.format, "openai"),
        "gen_ai.request.model": clean(attempt.model, LONGEST_MODEL),
        "gen_ai.request.max_tokens": record.max_tokens if 0 <= (record.max_tokens or 0) < 2**63 else None,
        "gen_ai.request.stream": record.streams,
        "gen_ai.response.time_to_first_chunk": _first_chunk(record, attempt),
        "gen_ai.conversation.id": clean(record.session),
        "server.address": origin and origin.host,
        "server.port": origin and origin.port,
        "http.response.status_code": attempt.status or None,
        "error.type": str(attempt.status) if attempt.status >= 400 else attempt.failure,
        "seamline.provider": attempt.provider,
        "seamline.purpose": attempt.purpose,
        "seamline.upstream.request_id": clean(attempt.request_id),
    }


def _first_chunk(record: Record, attempt: Attempt) -> float | None:
    """Known for the attempt that began the client's stream."""
    if not record.streams or record.first_byte is None or attempt.status != 200:
        return None
    seconds = record.first_byte - attempt.at_ms / 1000
    return seconds if 0 <= seconds <= attempt.ms / 1000 + _ROUNDING else None


def _of_answer(record: Record, number: int, prices: Prices) -> Attributes:
    spends = [spend for spend in record.spends if spend.attempt == number]
    if not spends:
        return {}
    charges = bill(prices, spends).charges
    last = spends[-1]
    reason = last.ending.get("stop_reason")
    return {
        "gen_ai.response.id": clean(last.message_id),
        "gen_ai.response.model": clean(last.model, LONGEST_MODEL),
        "gen_ai.response.finish_reasons": (clean(str(reason)),) if reason else None,
        "gen_ai.usage.input_tokens": sum(c.input + c.cache_read + c.cache_write for c in charges),
        "gen_ai.usage.output_tokens": sum(c.output for c in charges),
        "gen_ai.usage.reasoning.output_tokens": count(
            as_object(last.usage.get("output_tokens_details")), "thinking_tokens"
        )
        or None,
        "gen_ai.usage.cache_read.input_tokens": sum(c.cache_read for c in charges),
        "gen_ai.usage.cache_write.input_tokens": sum(c.cache_write for c in charges),
    }
