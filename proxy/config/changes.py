"""What differs between two configs, by name alone: a value could be a secret."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict


def changes(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Name each difference, such as `keys.ci removed` or `server.repair changed`."""
    if isinstance(old, Struct) and isinstance(new, Struct):
        old, new = asdict(old), asdict(new)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        yield f"{path} {'added' if old is None else 'removed' if new is None else 'changed'}"
        return
    for name in old | new:
        if old.get(name) != new.get(name):
            yield from changes(old.get(name), new.get(name), f"{path}.{name}".lstrip("."))
