"""OpenTelemetry: a span for each request and a child for each attempt. Imported only when tracing is on."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPMethod
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy import __version__
from proxy.config import clouds
from proxy.config.schema import Config, Provider
from proxy.config.urls import parse_url
from proxy.money.units import LONGEST_MODEL, clean, dollars
from proxy.money.usage import Usage
from proxy.observe.record import Attempt, Record

_MOST_WAITING_BATCHES = 64
_ROUNDING = 2e-5  # of an attempt's start and length, in seconds
_VENDORS = {clouds.BEDROCK: "aws.bedrock", clouds.MANTLE: "aws.bedrock", clouds.VERTEX: "gcp.vertex_ai"}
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

    def add(self, records: Sequence[Record], config: Config) -> None:
        if len(self._waiting) < _MOST_WAITING_BATCHES:
            made = asyncio.get_running_loop().run_in_executor(self._thread, self._make, records, config)
            self._waiting.add(made)
            made.add_done_callback(self._waiting.discard)

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._provider.shutdown)
        self._thread.shutdown()

    def _make(self, records: Sequence[Record], config: Config) -> None:
        for record in records:
            headers = {"traceparent": record.traceparent[:200], "tracestate": record.tracestate[:1024]}
            caller = TraceContextTextMapPropagator().extract(headers)
            start = int(record.time * 1e9)
            name = record.path if record.path in ("/v1/messages", "/v1/messages/count_tokens") else "other"
            request = self._tracer.start_span(name, caller, SpanKind.SERVER, start_time=start)
            if request.is_recording():
                _describe(request, _of_request(record, config))
                for number, attempt in enumerate(record.attempts):
                    attributes = _of_attempt(record, attempt, config) | _of_answer(record.usages.get(number))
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


def _of_request(record: Record, config: Config) -> Attributes:
    """A request's attributes. Tokens are on its attempts alone, so that a sum over a trace counts them once."""
    return {
        "http.request.method": record.method if record.method in HTTPMethod.__members__ else "_OTHER",
        "url.scheme": "https" if config.server.tls_cert else "http",
        "url.path": clean(record.path),
        "http.response.status_code": record.status or None,
        "client.address": record.address,
        "user_agent.original": record.user_agent,
        "error.type": None if record.outcome in ("ok", "cancelled") else record.outcome,
        "gen_ai.request.model": clean(record.model, LONGEST_MODEL),
        "gen_ai.conversation.id": record.session,
        "gen_ai.agent.id": record.agent,
        "seamline.request.id": record.id,
        "seamline.key": record.key,
        "seamline.team": record.team,
        "seamline.outcome": record.outcome,
        "seamline.reasons": tuple(dict.fromkeys(record.reasons)),
        "seamline.cost_usd": dollars(record.bill.cost),
    }


def _of_attempt(record: Record, attempt: Attempt, config: Config) -> Attributes:
    provider = config.providers.get(attempt.provider)
    origin = parse_url(provider.base_url).origin if provider and provider.base_url else None
    return {
        "gen_ai.operation.name": "count_tokens" if record.path.endswith("/count_tokens") else "chat",
        "gen_ai.provider.name": provider and _vendor(provider),
        "gen_ai.request.model": clean(attempt.model, LONGEST_MODEL),
        "gen_ai.request.max_tokens": record.max_tokens if 0 <= (record.max_tokens or 0) < 2**63 else None,
        "gen_ai.request.stream": record.streams,
        "gen_ai.response.time_to_first_chunk": _first_chunk(record, attempt),
        "gen_ai.conversation.id": record.session,
        "server.address": origin and origin.host,
        "server.port": origin and origin.port,
        "http.response.status_code": attempt.status or None,
        "error.type": str(attempt.status) if attempt.status >= 400 else attempt.failure,
        "seamline.provider": attempt.provider,
        "seamline.purpose": attempt.purpose,
        "seamline.upstream.request_id": clean(attempt.request_id),
    }


def _vendor(provider: Provider) -> str:
    endpoint = clouds.endpoint_of(provider)
    return (endpoint and _VENDORS.get(endpoint)) or ("anthropic" if provider.format == "anthropic" else "openai")


def _first_chunk(record: Record, attempt: Attempt) -> float | None:
    """The time to the first chunk, which is known only for the attempt that began the client's stream."""
    if not record.streams or record.first_byte is None or attempt.status != 200:
        return None
    seconds = record.first_byte - attempt.at_ms / 1000
    return seconds if 0 <= seconds <= attempt.ms / 1000 + _ROUNDING else None


def _of_answer(usage: Usage | None) -> Attributes:
    if usage is None:
        return {}
    passes = usage.passes
    return {
        "gen_ai.response.id": clean(usage.message_id),
        "gen_ai.response.model": passes[-1].model,
        "gen_ai.response.finish_reasons": (clean(str(usage.stop_reason)),) if usage.stop_reason else None,
        "gen_ai.usage.input_tokens": sum(one.input + one.cache_read + one.cache_write for one in passes),
        "gen_ai.usage.output_tokens": sum(one.output for one in passes),
        "gen_ai.usage.reasoning.output_tokens": usage.thinking_tokens or None,
        "gen_ai.usage.cache_read.input_tokens": sum(one.cache_read for one in passes),
        "gen_ai.usage.cache_write.input_tokens": sum(one.cache_write for one in passes),
    }
