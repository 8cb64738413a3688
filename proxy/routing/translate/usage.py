"""An OpenAI-style host's usage, as the Messages API reports it."""

from proxy.messages.stream.message import Json, as_object


def translate_usage(usage: Json, *, writes_for_an_hour: bool = False) -> Json:
    """Translate either format's usage. Its prompt count includes cached tokens; Anthropic's input count does not."""
    details = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    prompt = _count(usage.get("prompt_tokens"), usage.get("input_tokens"))
    output = _count(usage.get("completion_tokens"), usage.get("output_tokens"))
    if prompt:  # xAI and Gemini count reasoning only in the total
        output = max(output, _count(usage.get("total_tokens")) - prompt)
    read = _count(details.get("cached_tokens"), usage.get("prompt_cache_hit_tokens"), usage.get("cached_tokens"))
    written = _count(details.get("cache_write_tokens"))
    translated: Json = {
        "input_tokens": max(prompt - read - written, 0),
        "output_tokens": output,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
    }
    if written and writes_for_an_hour:
        translated["cache_creation"] = {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": written}
    return translated


def _count(*spellings: object) -> int:
    """The first that is a count above zero."""
    for value in spellings:
        if type(value) is int and value > 0:
            return value
    return 0
