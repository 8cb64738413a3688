import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from proxy.config.schema import Config, Server
from proxy.observe.recorder import check_at_start
from tests.support.blocks import SONNET
from tests.support.ledgers import ANA, CONFIG, HELLO
from tests.support.proxies import eventually
from tests.support.upstream import refuses, streams

service = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def attributes(holder):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in holder.attributes}


async def test_a_request_and_its_attempts_reach_a_collector(spawn, upstream, stack):
    exports = []

    async def collect(request):
        exports.extend(service.ExportTraceServiceRequest.FromString(await request.read()).resource_spans)
        return web.Response()

    collector = await stack.enter_async_context(RawTestServer(collect))
    environ = {"UP": upstream.url, "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.port}"}
    proxy = await spawn("--workers", "2", config=CONFIG, environ=environ)
    upstream.will(refuses(529), streams("OK", cache_read_input_tokens=900))
    await proxy.post(HELLO | {"model": "pair"}, traceparent=f"00-{TRACE}-{PARENT}-01", **ANA)
    await proxy.post(HELLO, traceparent=f"00-{TRACE}-{PARENT}-00", **ANA)
    proxy.process.terminate()
    await proxy.process.wait()

    assert attributes(exports[0].resource)["service.name"] == "seamline"
    failed, answered, whole = [span for export in exports for scope in export.scope_spans for span in scope.spans]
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
