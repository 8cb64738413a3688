"""The Messages endpoint: judge a request, then answer it whole or as events."""

import json
import secrets
from collections.abc import Collection, Iterator

from proxy.simulator.cache import PromptCache, count_tokens
from proxy.simulator.check_contents import check_contents, check_picky
from proxy.simulator.check_history import check_history
from proxy.simulator.check_request import check_fields, check_markers, check_tools
from proxy.simulator.hosts import check_host
from proxy.simulator.script import ADVICE, EMOJI, Reply, directives, pieces, write_reply
from proxy.simulator.seals import ANY_ACCOUNT, BINDING_BETA, Chain, check_seals
from proxy.simulator.transcript import Json, RefusalError, Transcript


def judge(
    request: Json, betas: list[str], account: str = "", *, is_gateway: bool = False, generates: bool = True
) -> tuple[Transcript, Chain]:
    """Raises `RefusalError` with the API's words."""
    try:
        check_fields(request, generates=generates)
        transcript = Transcript(request)
        check_tools(transcript, betas, is_gateway=is_gateway)
        check_history(transcript, betas, is_gateway=is_gateway)
        check_contents(transcript)
        check_markers(transcript)
        if "picky" in directives(transcript):
            check_picky(transcript)
        return transcript, check_seals(transcript, betas, account)
    except KeyError as error:
        raise RefusalError(f"{error.args[0]}: Field required") from None
    except (TypeError, AttributeError, IndexError):
        raise RefusalError("Input does not have the expected type") from None


def refusal_of(body: bytes, betas: tuple[str, ...], is_translated: bool) -> tuple[int, str] | None:
    """The status and words with which a saved request would be refused."""
    try:
        if is_translated:
            check_host(json.loads(body), ANY_ACCOUNT)
        else:
            judge(json.loads(body), [*betas, BINDING_BETA], ANY_ACCOUNT)
    except RefusalError as error:
        return error.status, str(error)
    except (ValueError, RecursionError) as error:
        return 400, f"The request body is not valid JSON: {error}"
    return None


def answer(transcript: Transcript, chain: Chain, cache: PromptCache, account: str) -> tuple[Json, Reply]:
    reply = write_reply(transcript, account)
    if has_no_output := not transcript.request["max_tokens"]:
        reply = Reply(stop_reason="max_tokens")
    for block in reply.content:
        if block["type"] == "thinking":
            block["signature"] = chain.sign(block["thinking"])
        chain.add("assistant", block)
    output = 0 if has_no_output else count_tokens(json.dumps(reply.content))
    usage: Json = cache.usage(transcript, account) | {"output_tokens": output}
    if reply.advisor_models:
        counts = {name: count for name, count in usage.items() if isinstance(count, int)}
        nothing = dict.fromkeys(counts, 0)
        read = {"input_tokens": sum(counts.values()), "output_tokens": count_tokens(ADVICE)}
        advice = [{**nothing, **read, "type": "advisor_message", "model": model} for model in reply.advisor_models]
        usage["iterations"] = [{**usage, "type": "message"}, *advice, {**nothing, "type": "message"}]
    if searches := sum(block["type"] == "web_search_tool_result" for block in reply.content):
        usage["server_tool_use"] = {"web_search_requests": searches, "web_fetch_requests": 0}
    message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": transcript.model}
    ending = {"stop_reason": reply.stop_reason, "stop_sequence": None}
    return {**message, "content": reply.content, **ending, "usage": usage}, reply


def event(kind: str, /, **fields: object) -> bytes:
    data = json.dumps({"type": kind, **fields}, separators=(",", ":"))
    return f"event: {kind}\ndata: {data}\n\n".encode()


def events(message: Json, modifiers: Collection[str] = ()) -> Iterator[bytes]:
    usage = message["usage"]
    opening = {name: count for name, count in usage.items() if "input" in name or name == "cache_creation"} | {
        "output_tokens": 1
    }
    stop: Json = {}
    if "late" in modifiers:
        stop = {"usage": usage}
        opening, usage = ({name: n for name, n in part.items() if "cache" not in name} for part in (opening, usage))
    if "zeros" in modifiers:
        usage = {name: 0 if "input" in name else n for name, n in usage.items() if isinstance(n, int)}
    yield event("message_start", message=message | {"content": [], "stop_reason": None, "usage": opening})
    yield event("ping")
    for index, block in enumerate(message["content"]):
        start, deltas = _split(block)
        yield event("content_block_start", index=index, content_block=start)
        for delta in deltas:
            yield event("content_block_delta", index=index, delta=delta)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta={"stop_reason": message["stop_reason"], "stop_sequence": None}, usage=usage)
    yield event("message_stop", **stop)


def _split(block: Json) -> tuple[Json, list[Json]]:
    if block["type"] == "text":
        words = [block["text"]] if block["text"].endswith(EMOJI) else pieces(block["text"])
        return block | {"text": ""}, [{"type": "text_delta", "text": piece} for piece in words]
    if block["type"] == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(block["thinking"])]
        signature = {"type": "signature_delta", "signature": block["signature"]}
        return block | {"thinking": "", "signature": ""}, [*deltas, signature]
    if "input" in block:
        parts = ["", *pieces(json.dumps(block["input"]) if block["input"] else "")]
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": part} for part in parts]
    return block, []
