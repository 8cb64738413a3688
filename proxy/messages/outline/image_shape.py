"""What kind an inline image is, told from the first characters of its base64 with nothing decoded."""

import re

from msgspec import Raw

_ANY = rb"(?:\\u00..|\\?.)"  # some encoders escape `/` and `+`
_SIGNATURES = re.compile(rb'"(?:(?P<png>iVBOR)|(?P<jpeg>\\?/9j\\?/)|(?P<gif>R0lGO)|(?P<webp>UklGR%b{6}XRUJQ))' % _ANY)
_MEDIA_TYPES: dict[str | None, str] = {kind: f"image/{kind}" for kind in _SIGNATURES.groupindex}


def media_type_of(data: bytes | Raw) -> str | None:
    """`data` is the JSON string. `None` if it starts like no format that the API takes."""
    found = _SIGNATURES.match(data)
    return _MEDIA_TYPES[found.lastgroup] if found else None
