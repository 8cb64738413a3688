"""Words for config mistakes. Each names the key and the fix, and none quotes a value that could be a secret."""

import difflib
from collections.abc import Collection
from functools import cache
from typing import Any, cast

import msgspec
from msgspec import inspect

_TABLES = (inspect.StructType, inspect.DictType)


class ConfigError(Exception):
    pass


def nearest(name: str, known: Collection[str]) -> str:
    if close := difflib.get_close_matches(name, known, n=1, cutoff=0.6):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(known)}." if known else "None is defined."


def check_shape(value: Any, shape: inspect.Type, path: str = "") -> None:
    """Raise `ConfigError` for the first unknown or missing key. msgspec's own errors leave out table names."""
    shape = _table_in(shape) or shape
    if not isinstance(shape, _TABLES):
        return
    if not isinstance(value, dict):
        raise ConfigError(f"{path}: must be a table, written [{path}].")
    prefix = f"{path}." if path else ""
    if isinstance(shape, inspect.DictType):
        for name, item in value.items():
            check_shape(item, shape.value_type, prefix + name)
        return
    fields = _fields(shape.cls)
    for name, item in value.items():
        if name not in fields:
            raise ConfigError(f"{prefix}{name}: unknown key. {_instead_of(path, name, item, fields)}")
        kind = fields[name].type
        if _table_in(kind) is not None or isinstance(kind, _TABLES):
            check_shape(item, kind, prefix + name)
        if not isinstance(kind, _TABLES):
            check_value(item, shape.cls, name, prefix + name)
    for name, field in fields.items():
        if field.required and name not in value:
            raise ConfigError(f"{prefix}{name}: missing. Add it, as {_describe(field.type)}.")


def _instead_of(path: str, name: str, value: Any, known: Collection[str]) -> str:
    """Advice for an unknown key. It may be half of a name: TOML reads [prices.gpt-4.1] as "1" inside "gpt-4"."""
    group, _, start = path.partition(".")
    if start and isinstance(value, dict) and not difflib.get_close_matches(name, known):
        return f'A name with a dot needs quotes: [{group}."{start}.{name}"].'
    return nearest(name, known)


def _table_in(shape: inspect.Type) -> inspect.Type | None:
    for option in shape.types if isinstance(shape, inspect.UnionType) else ():
        if isinstance(option, inspect.StructType):
            return option
    return None


@cache
def _fields(section: type[msgspec.Struct]) -> dict[str, inspect.Field]:
    return {field.name: field for field in cast(inspect.StructType, inspect.type_info(section)).fields}


@cache
def _annotations(section: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(section)}


def check_value(value: Any, section: type[msgspec.Struct], name: str, label: str, *, strict: bool = False) -> Any:
    """The value as the type of that key. Unless `strict`, text may stand for a number or a boolean."""
    kind = _annotations(section)[name]
    try:
        return msgspec.convert(value, kind, strict=strict or not isinstance(value, str))
    except msgspec.ValidationError:
        raise ConfigError(f"{label}: must be {_describe(inspect.type_info(kind))}.") from None


def _describe(shape: inspect.Type) -> str:
    match shape:
        case inspect.UnionType(types=types):
            return " or ".join(_describe(kind) for kind in types if not isinstance(kind, inspect.NoneType))
        case inspect.LiteralType(values=values):
            return "one of " + ", ".join(f'"{value}"' for value in values)
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType(ge=least, le=most):
            return f"a whole number from {least}" + (f" to {most}" if most else " up")
        case inspect.FloatType(gt=None, le=most):
            return "a number from 0 " + (f"to {most:,.0f}" if most else "up")
        case inspect.FloatType():
            return "a number above 0"
        case inspect.VarTupleType(item_type=item, min_length=least):
            return f"a {'non-empty ' if least else ''}list in [brackets], each item {_describe(item)}"
        case inspect.Metadata(extra_json_schema={"description": description}):
            return str(description)
        case inspect.StructType() | inspect.DictType():
            return "a table in {braces}" + (" of strings" if isinstance(shape, inspect.DictType) else "")
    return "a non-empty string in quotes"
