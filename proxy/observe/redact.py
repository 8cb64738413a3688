"""An upstream's error as the ledger keeps it: its own words, without what it quotes from the request."""

import re

from proxy.messages.stream.message import as_object
from proxy.messages.wire.splice import encode
from proxy.messages.wire.text import read_object
from proxy.money.ledger.rows import clean

_LONGEST_MESSAGE = 300
_LONGEST_READ = 2000
_LONGEST_SEARCHED = 1024 * 1024  # of the request's end, so that the search takes a few milliseconds at most
_ECHO_WORDS = 3
_GAP = "…"
_CREDENTIAL = re.compile(r"\bsk-[\w*-]{8,}|(?<=Bearer )[\w.~+/=-]{16,}")
_QUOTED = re.compile(
    r"""(?P<structure> \[?\{.* | input_value=.* )
    | (?<!\w) (?P<quote>['"`]) (?P<text> (?:\\.|(?<=\w)'(?=\w)|(?!(?P=quote)).)* ) (?:(?P=quote)|$)
    | “[^”]*”?""",
    re.VERBOSE,
)
_NAME = re.compile(r"[\w.:/@\[\]-]{1,80}")
# What comes before a quoted name that belongs to the protocol or the tools, and not to what anyone wrote.
_BEFORE_A_NAME = re.compile(
    r"(?:\b(?:argument|beta|field|function|header|id|level|model|name|named|parameter|propert(?:y|ie)|reference|role"
    r"|tag|tool|type|using|use|should be|must be)s?|['\"],? (?:or|and)|['\"],):? ?$",
    re.IGNORECASE,
)
_API_WORD = re.compile(
    r"(?:[a-z]+_)+(?:calls?|id|result|tokens|use)"
    r"|user|assistant|system|developer|thinking|(?:messages|input|tools?)(?:[.\[][\w.\[\]]+)?"
)


def upstream_error(envelope: bytes, request: bytes | None) -> dict[str, str]:
    document = read_object(envelope) if len(envelope) <= _LONGEST_SEARCHED else None
    error = as_object((document or {}).get("error"))
    message = error.get("message") or (document or {}).get("message") or (document or {}).get("error")
    if not isinstance(message, str):
        message = envelope[:_LONGEST_READ].decode(errors="replace")
    message = _CREDENTIAL.sub(_GAP, clean(" ".join(message[:_LONGEST_READ].split()), _LONGEST_READ))
    message = _QUOTED.sub(_without_quote, message)
    if request:
        message = _without_echoes(message[: _LONGEST_MESSAGE + 50], request[-_LONGEST_SEARCHED:])
    return {"type": clean(str(error.get("type") or ""), 60), "message": message[:_LONGEST_MESSAGE]}


def _without_quote(found: re.Match[str]) -> str:
    quote, text = found["quote"], found["text"]
    if not quote:
        return _GAP
    before = found.string[max(found.start() - 20, 0) : found.start()]
    if _NAME.fullmatch(text) and (quote == "`" or _API_WORD.fullmatch(text) or _BEFORE_A_NAME.search(before)):
        return found[0]
    return f"{quote}{_GAP}{quote}"


def _without_echoes(message: str, request: bytes) -> str:
    """Leaves out long runs of words that are also in the request, since not every upstream marks what it quotes."""
    words = message.split(" ")
    kept = words.copy()
    for start in range(len(words) - _ECHO_WORDS + 1):
        run = " ".join(words[start : start + _ECHO_WORDS]).strip(".,;:()")
        if len(run) >= 14 and encode(run)[1:-1] in request:
            kept[start : start + _ECHO_WORDS] = [_GAP] * _ECHO_WORDS
    return re.sub(f"{_GAP}(?: {_GAP})+", _GAP, " ".join(kept))
