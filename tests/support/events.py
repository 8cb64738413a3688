"""Streams as an upstream sends them, and a strict reader for what a client gets."""

import json
import re

from proxy.simulator.messages import events
from tests.support.blocks import SONNET, dump, model

OVERLOADED = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}\n\n'


def message(*blocks, stop="end_turn", **usage):
    usage = {"input_tokens": 50, "output_tokens": 5} | usage
    head = {"id": "msg_up", "type": "message", "model": SONNET}
    return {**head, **model(*blocks), "stop_reason": stop, "stop_sequence": None, "usage": usage}


def stream(*blocks, **options):
    return list(events(message(*blocks, **options)))


def openai_stream(*payloads):
    return [b"data: %b\n\n" % (payload if isinstance(payload, bytes) else dump(payload)) for payload in payloads]


def chat_stream(*deltas, finish="stop"):
    chunks = [{"model": "gpt", "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    return openai_stream(*chunks, {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}, b"[DONE]")


def parse(raw):
    assert raw.endswith((b"\n\n", b"\r\n\r\n")), f"ends inside an event: {raw[-60:]!r}"
    return [json.loads(data) for data in re.findall(rb"^data: ?(.*?)\r?$", raw, re.MULTILINE)]


def read(raw):
    """The message in a stream, which must be whole and in order."""
    first, *middle, last = [event for event in parse(raw) if event["type"] != "ping"]
    assert (first["type"], last["type"]) == ("message_start", "message_stop")
    result, arguments = first["message"], None
    content = result["content"]
    for event in middle:
        if event["type"] == "message_delta":
            result |= event["delta"] | {"usage": result["usage"] | event["usage"]}
        elif event["type"] == "content_block_start":
            assert arguments is None and event["index"] == len(content)
            content.append(event["content_block"])
            arguments = ""
        else:
            assert arguments is not None and event["index"] == len(content) - 1
            if event["type"] == "content_block_stop":
                content[-1] |= {"input": json.loads(arguments)} if arguments else {}
                arguments = None
            elif "partial_json" in event["delta"]:
                arguments += event["delta"]["partial_json"]
            else:
                field = event["delta"]["type"].removesuffix("_delta")
                content[-1][field] += event["delta"][field]
    assert arguments is None
    return result
