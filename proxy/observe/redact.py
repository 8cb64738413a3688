"""An upstream's error as the ledger keeps it: its own words, without what it quotes from the request."""

import re
from itertools import product

from proxy.messages.stream.message import as_object
from proxy.messages.wire.text import read_object
from proxy.money.units import clean

_LONGEST_MESSAGE = 300
_LONGEST_READ = 2000
# Only this much of a request's start and of its end is searched, to keep the loop free.
_SEARCHED_START, _LONGEST_SEARCHED = 256 * 1024, 1024 * 1024
# An echo is a run of words, a whole short text, a run of characters in a script without spaces, or one odd word.
_ECHO_WORDS, _SHORTEST_RUN = 3, 14
_ECHO_CHARACTERS = 4
_ECHO_PART, _SHORTEST_ODD_WORD, _LONGEST_PLAIN_WORD = 16, 12, 20
_MOST_STOCK = 100
_GAP = "…"
_NUMBER = re.compile(r"\d{1,10}")
_CREDENTIAL = re.compile(r"\bsk-[\w*-]{8,}|\beyJ[\w-]{7,}\.[\w.-]+|(?<=Bearer )[\w.~+/=-]{16,}")
# Local servers put what the model wrote after these words, and it can hold any quotation mark.
_OUTPUT = re.compile(r"(Failed to parse input at pos \d+: ?|\blast read: |\braw=|\bfailed_generation['\"]?[:=] ?).+")
_QUOTED = re.compile(
    r"""(?P<structure> \[?\{.* | input_value=.* )
    | (?<!\w) (?P<quote>['"`]) (?P<text> (?:\\.|(?<=\w)'(?=\w)|(?!(?P=quote)).)* ) (?:(?P=quote)|$)
    | “[^”]*”?""",
    re.VERBOSE,
)
_NAME = re.compile(r"[\w.:/@\[\]-]{1,80}")
# These words come before a quoted name that belongs to the protocol or the tools, and not to what anyone wrote.
_BEFORE_A_NAME = re.compile(
    r"(?:\b(?:argument|beta|field|function|header|id|level|model|name|named|parameter|propert(?:y|ie)|reference|role"
    r"|tag|tool|type|using|use|should be|must be)s?|['\"],? (?:or|and)|['\"],):? ?$",
    re.IGNORECASE,
)
_API_WORD = re.compile(
    r"(?:[a-z]+_)+(?:calls?|id|result|tokens|use)"
    r"|user|assistant|system|developer|thinking|(?:messages|input|tools?)(?:[.\[][\w.\[\]]+)?"
)
_NAMING_FIELDS = (b"id", b"tool_use_id", b"name", b"tool_name", b"type", b"media_type", b"model")
_SHORT_TEXT = re.compile(rb'"(?:text|content|system)":"([^"]{4,40}?)[.!?]?"')
_UNSPACED = re.compile("[\u0e00-\U0010ffff]")  # Thai, and the scripts and symbols that follow it in Unicode
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_ASCII = bytes(range(128))
_PUNCTUATION = ".,;:()[]<>!?'\"`"


def upstream_error(envelope: bytes, request: bytes | None, stock: set[str] | None = None) -> dict[str, str]:
    """`stock` gathers the messages that held no echo, so that a flood of one costs a single search."""
    document = read_object(envelope) if len(envelope) <= _LONGEST_SEARCHED else None
    error = as_object((document or {}).get("error"))
    message = error.get("message") or (document or {}).get("message") or (document or {}).get("error")
    if not isinstance(message, str):
        message = envelope[:_LONGEST_READ].decode(errors="replace")
    message = _ESCAPES.sub(lambda found: _unescaped(found[0]), message[:_LONGEST_READ])
    message = clean(" ".join(message.split()), _LONGEST_READ)
    message = _OUTPUT.sub(rf"\1{_GAP}", _CREDENTIAL.sub(_GAP, message))
    message = _QUOTED.sub(_without_quote, message)
    message = message[: _LONGEST_MESSAGE + 50]
    if request:
        message = _without_echoes(message, request) if stock is None else _unless_stock(message, request, stock)
    return {"type": clean(str(error.get("type") or ""), 60), "message": message[:_LONGEST_MESSAGE]}


def _without_quote(found: re.Match[str]) -> str:
    quote, text = found["quote"], found["text"]
    if not quote:
        return _GAP
    before = found.string[max(found.start() - 20, 0) : found.start()]
    if _NAME.fullmatch(text) and (quote == "`" or _API_WORD.fullmatch(text) or _BEFORE_A_NAME.search(before)):
        return found[0]
    return f"{quote}{_GAP}{quote}"


def _unless_stock(message: str, request: bytes, stock: set[str]) -> str:
    """Leave out the echoes, unless a message that differs only in its numbers has been found to hold none."""
    if (shape := _NUMBER.sub("0", message)) in stock:
        return message
    if (kept := _without_echoes(message, request)) == message:
        if len(stock) == _MOST_STOCK:
            stock.clear()
        stock.add(shape)
    return kept


def _without_echoes(message: str, request: bytes) -> str:
    """Leave out what is also in the request, since not every upstream marks what it quotes."""
    request = request[: max(min(len(request) - _LONGEST_SEARCHED, _SEARCHED_START), 0)] + request[-_LONGEST_SEARCHED:]
    if b"\\u" in request:
        request = _unescaped(request.decode(errors="replace")).encode()
    request = _squeezed(request)
    words = _without_unspaced_echoes(message, request).split(" ")
    kept = words.copy()
    for start in range(len(words) - _ECHO_WORDS + 1):
        run = " ".join(words[start : start + _ECHO_WORDS]).strip(_PUNCTUATION + _GAP)
        if len(run) >= _SHORTEST_RUN and _squeezed(run.encode()) in request:
            kept[start : start + _ECHO_WORDS] = [_GAP] * _ECHO_WORDS
    short_texts = set(_SHORT_TEXT.findall(request))
    for start, count in product(range(len(words)), range(1, _ECHO_WORDS + 1)):
        few = words[start : start + count]
        if _squeezed("".join(few).encode()).strip(_PUNCTUATION.encode()) in short_texts:
            kept[start : start + count] = [_GAP] * len(few)
    kept = [_GAP if _is_echoed_word(word.strip(_PUNCTUATION), request) else word for word in kept]
    return re.sub(f"{_GAP}(?: ?{_GAP})+", _GAP, " ".join(kept))


def _without_unspaced_echoes(message: str, request: bytes) -> str:
    """Compare by characters where words have no spaces. ASCII within or beside such an echo goes with it."""
    places = [found.start() for found in _UNSPACED.finditer(message)]
    if len(places) < _ECHO_CHARACTERS:
        return message
    beyond_ascii, kept = request.translate(None, _ASCII), list(message)
    for first in range(len(places) - _ECHO_CHARACTERS + 1):
        start, end = places[first], places[first + _ECHO_CHARACTERS - 1] + 1
        if message[start:end].encode().translate(None, _ASCII) in beyond_ascii:
            while start and _is_ascii_word(message[start - 1]):
                start -= 1
            while _is_ascii_word(message[end : end + 1]):
                end += 1
            kept[start:end] = _GAP * (end - start)
    return "".join(kept)


def _is_ascii_word(text: str) -> bool:
    return text.isascii() and text.isalnum()


def _is_echoed_word(word: str, request: bytes) -> bool:
    """Whether a word is too long or odd to be in the request by chance, and names no field, tool, model or id there."""
    if not word.isascii() and len(word) >= _ECHO_CHARACTERS and word.encode() in request:
        return True
    is_plain = word.isalpha() and len(word) <= _LONGEST_PLAIN_WORD
    if len(word) < _SHORTEST_ODD_WORD or is_plain or _UNSPACED.search(word) or _API_WORD.fullmatch(word):
        return False
    text = _squeezed(word.encode())
    starts = range(0, max(len(text) - _ECHO_PART, 0) + 1, _ECHO_PART // 4)
    if not any(text[start : start + _ECHO_PART] in request for start in starts):
        return False
    is_field = any(b'"%b":' % part in request for part in text.split(b".")[-2:])
    return not is_field and not any(b'"%b":"%b"' % (field, text) in request for field in _NAMING_FIELDS)


def _unescaped(text: str) -> str:
    """Replace the Unicode escapes in a part of a JSON text with their characters."""
    halves = text.encode("raw_unicode_escape").decode("raw_unicode_escape", "replace")
    return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _squeezed(text: bytes) -> bytes:
    """Remove white space and backslashes, so that a text is the same however it was wrapped or escaped."""
    for escape in rb"\n", rb"\r", rb"\t":
        text = text.replace(escape, b"")
    return text.translate(None, b" \n\r\t\\")
