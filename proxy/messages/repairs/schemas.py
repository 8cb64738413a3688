"""Mends tool declarations: repeated names, and a union at the root of a schema."""

from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs.removal import edit_definitions, keep_one_tool_loaded, remove_tools
from proxy.messages.wire.splice import edit_object, encode, field, fields, items

_UNIONS = ("allOf", "anyOf", "oneOf")
# A tool may refer to one large definition from every branch, or to itself. This keeps the work linear in its size.
_MOST_READINGS = 20


def remove_duplicate_tools(draft: Draft) -> int:
    if count := remove_tools(draft, m.DUPLICATE):
        keep_one_tool_loaded(draft)
    return count


def flatten_root_unions(draft: Draft) -> int:
    if count := sum(1 for tool in draft.tools if tool.traits & m.UNION):
        draft.set_tools([_flat_tool(raw) if tool.traits & m.UNION else raw for tool, raw in draft.open_tools()])
    return count + edit_definitions(draft, m.UNION, _flat_tool)


def _flat_tool(tool: bytes) -> bytes:
    """One object with every branch's properties, which requires only what every valid input has."""
    schema = field(tool, "input_schema")
    merger = _Merger(schema)
    required, is_closed = merger.read(schema)
    properties = b",".join(b"%b:%b" % (encode(name), _either(forms)) for name, forms in merger.properties.items())
    changes: dict[str, bytes | None] = dict.fromkeys(_UNIONS)
    changes |= {"type": b'"object"', "properties": b"{%b}" % properties}
    changes["required"] = b"[%b]" % b",".join(required) if required else None
    if is_closed:  # A strict tool's schema must stay closed.
        changes["additionalProperties"] = b"false"
    return edit_object(tool, input_schema=edit_object(schema, **changes))


def _either(forms: dict[bytes, None]) -> bytes:
    return b'{"anyOf":[%b]}' % b",".join(forms) if len(forms) > 1 else next(iter(forms))


def _members(value: bytes) -> dict[str, bytes]:
    return {key: bytes(item) for key, item in fields(value).items()} if value.startswith(b"{") else {}


def _items(value: bytes) -> list[bytes]:
    return items(value) if value.startswith(b"[") else []


class _Merger:
    def __init__(self, root: bytes) -> None:
        self.properties: dict[str, dict[bytes, None]] = {}  # each one's distinct schemas, in order
        self._bytes_left = _MOST_READINGS * len(root)
        self._definitions = {
            encode(f"#/{section}/{name}"): definition
            for section in ("$defs", "definitions")
            for name, definition in _members(field(root, section)).items()
        }
        self._open: set[bytes] = set()

    def read(self, schema: bytes, depth: int = 0) -> tuple[list[bytes], bool]:
        """Gather its properties. Returns the names that it always requires, and whether it allows no others."""
        self._bytes_left -= len(schema)
        members = _members(schema) if self._bytes_left > 0 and depth < _MOST_READINGS else {}
        for name, form in _members(members.get("properties", b"")).items():
            self.properties.setdefault(name, {})[form] = None
        parts = [(_items(members.get("required", b"")), members.get("additionalProperties") == b"false")]
        parts += [self.read(branch, depth + 1) for branch in _items(members.get("allOf", b""))]
        if (reference := members.get("$ref", b"")) in self._definitions and reference not in self._open:
            self._open.add(reference)
            parts.append(self.read(self._definitions[reference], depth + 1))
            self._open.remove(reference)
        for key in "anyOf", "oneOf":
            if choices := [self.read(branch, depth + 1) for branch in _items(members.get(key, b""))]:
                shared = set(choices[0][0]).intersection(*(names for names, _ in choices))
                parts.append(([name for name in choices[0][0] if name in shared], all(shut for _, shut in choices)))
        return list(dict.fromkeys(name for names, _ in parts for name in names)), any(shut for _, shut in parts)
