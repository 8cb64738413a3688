import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from proxy.config.schema import Config, Server
from proxy.observe.record import Record
from proxy.observe.recorder import check_at_start
from tests.support.blocks import SONNET
from tests.support.ledgers import ANA, CONFIG, HELLO
from tests.support.proxies import eventually
from tests.support.upstream import refuses, streams

service = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def attributes(holder):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in holder.attributes}


@pytest.fixture
def exports():
    return []


@pytest.fixture
async def collector(stack, exports):
    """The variable that sends spans to `exports`."""

    async def collect(request):
        exports.extend(service.ExportTraceServiceRequest.FromString(await request.read()).resource_spans)
        return web.Response()

    server = await stack.enter_async_context(RawTestServer(collect))
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.port}"}


def spans_in(exports):
    return [span for export in exports for scope in export.scope_spans for span in scope.spans]


async def test_a_request_and_its_attempts_reach_a_collector(spawn, upstream, collector, exports):
    environ = {"UP": upstream.url, **collector}
    proxy = await spawn("--workers", "2", config=CONFIG, environ=environ)
    upstream.will(refuses(529), streams("OK", cache_read_input_tokens=900))
    await proxy.post(HELLO | {"model": "pair"}, traceparent=f"00-{TRACE}-{PARENT}-01", **ANA)
    await proxy.post(HELLO, traceparent=f"00-{TRACE}-{PARENT}-00", **ANA)
    proxy.process.terminate()
    await proxy.process.wait()

    assert attributes(exports[0].resource)["service.name"] == "seamline"
    failed, answered, whole = spans_in(exports)
    assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == (TRACE, PARENT)
    assert attributes(whole)["seamline.cost_usd"] == 0.00033 and attributes(whole)["seamline.key"] == "ana"
    assert failed.parent_span_id == answered.parent_span_id == whole.span_id
    assert (attributes(failed)["error.type"], failed.status.code) == ("529", failed.status.STATUS_CODE_ERROR)
    assert (answered.name, answered.kind) == ("chat claude-opus-4-8", answered.SPAN_KIND_CLIENT)
    assert whole.start_time_unix_nano <= failed.start_time_unix_nano < answered.start_time_unix_nano
    found = {name.removeprefix("gen_ai."): value for name, value in attributes(answered).items()}
    assert (found["usage.input_tokens"], found["usage.cache_read.input_tokens"]) == (950, 900)
    assert (found["provider.name"], found["response.model"], found["conversation.id"]) == ("anthropic", SONNET, "s-1")
    assert 0 < found["response.time_to_first_chunk"] < (whole.end_time_unix_nano - answered.start_time_unix_nano) / 1e9
    assert "gen_ai.response.time_to_first_chunk" not in attributes(failed)
    assert "Hello" not in str(exports) and "secret" not in str(exports)


async def test_a_span_has_its_requests_method_and_tracestate(spawn, upstream, collector, exports):
    proxy = await spawn("--upstream", upstream.url, environ=collector)
    await proxy.post(HELLO, traceparent=f"00-{TRACE}-{PARENT}-01", tracestate="vendor=a,other=b")
    await proxy.get("/v1/files")
    await proxy.post(None, "/v1/files", "PROPFIND")
    proxy.process.terminate()
    await proxy.process.wait()

    requests = [attributes(span) for span in spans_in(exports) if span.kind == span.SPAN_KIND_SERVER]
    assert [found["http.request.method"] for found in requests] == ["POST", "GET", "_OTHER"]
    assert {found["url.scheme"] for found in requests} == {"http"}
    states = [span.trace_state for span in spans_in(exports) if span.trace_id.hex() == TRACE]
    assert states == ["vendor=a,other=b"] * 2


async def test_a_spans_scheme_is_https_where_seamline_serves_tls(collector, exports, monkeypatch):
    from proxy.observe.spans import Spans

    monkeypatch.setenv(*collector.popitem())
    spans = Spans({})
    spans.add([Record("", "/v1/messages", 0, 1)], Config(server=Server(tls_cert="cert.pem", tls_key="key.pem")))
    await spans.close()
    assert [attributes(span)["url.scheme"] for span in spans_in(exports)] == ["https"]


def test_a_protocol_that_is_not_spoken_is_named_unless_tracing_is_off(tmp_path):
    config = Config(server=Server(ledger=str(tmp_path / "ledger.db")))
    environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    assert "http/protobuf" in check_at_start(config, environ)[0]
    assert "no http/json" in check_at_start(config, environ | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"})[0]
    for off in ({"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}):
        assert not check_at_start(config, environ | off)


async def test_a_wrong_variable_costs_only_the_spans(spawn, upstream):
    environ = {"OTEL_EXPORTER_OTLP_ENDPOINT": upstream.url, "OTEL_BSP_MAX_QUEUE_SIZE": "0"}
    proxy = await spawn("--upstream", upstream.url, environ=environ)
    assert (await proxy.post(HELLO)).status == 200
    await eventually(lambda: "max_queue_size" in proxy.log.read_text())
