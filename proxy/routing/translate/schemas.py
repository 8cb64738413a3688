"""JSON schemas as OpenAI's validator takes them."""

import re
from typing import Any

from proxy.messages.stream.message import Json, as_object
from proxy.routing.translate.quirks import NO_STRICT, PLAIN_SCHEMAS

_UNICODE_CLASS = re.compile(r"\\[pP]")
_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_DATA = frozenset({"const", "default", "enum", "example", "examples"})
_STRICT_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


def adapt_schema(schema: Any, quirks: frozenset[str], *, is_strict: bool) -> tuple[Any, bool]:
    """The schema to send, and whether in strict mode."""
    is_strict = is_strict and NO_STRICT not in quirks and _is_closed(schema)
    if PLAIN_SCHEMAS not in quirks:
        return schema, is_strict
    unfit: list[Json] = []
    return _plain(schema, unfit), is_strict and not unfit


def _is_closed(schema: Any) -> bool:
    """OpenAI's strict mode refuses a schema with an optional or open-ended property."""
    if isinstance(schema, list):
        return all(map(_is_closed, schema))
    if not isinstance(schema, dict):
        return True
    if schema.get("type") == "object":
        is_all_required = set(as_object(schema.get("properties"))) == set(schema.get("required") or ())
        if schema.get("additionalProperties") is not False or not is_all_required:
            return False
    return all(map(_is_closed, schema.values()))


def _plain(schema: Any, unfit: list[Json]) -> Any:
    """The schema with no Unicode classes, and `items` on every array. `unfit` gathers what strict mode refuses."""
    if isinstance(schema, list):
        return [_plain(item, unfit) for item in schema]
    if not isinstance(schema, dict):
        return schema
    plain: Json = {}
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            names = (name for name in value if keyword != "patternProperties" or not _UNICODE_CLASS.search(name))
            plain[keyword] = {name: _plain(value[name], unfit) for name in names}
        elif not (keyword == "pattern" and isinstance(value, str) and _UNICODE_CLASS.search(value)):
            plain[keyword] = value if keyword in _DATA else _plain(value, unfit)
    kind = schema.get("type")
    lacks_items = "items" not in schema and "array" in (kind if isinstance(kind, list) else [kind])
    if lacks_items or "allOf" in schema or "oneOf" in schema or schema.get("format", "date") not in _STRICT_FORMATS:
        unfit.append(schema)
    return plain | {"items": {}} if lacks_items else plain
