"""An image's size in pixels, and whether its file is whole, read from the container alone."""

import struct
import zlib

_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_JPEG_SEGMENTS = 1000


def longest_side(image: bytes) -> int | None:
    """An image's longest side in pixels, or `None` if it cannot be told."""
    try:
        if image.startswith(b"\x89PNG"):
            return int(max(struct.unpack_from(">II", image, 16)))
        if image.startswith(b"GIF8"):
            return int(max(struct.unpack_from("<HH", image, 6)))
        if image.startswith(b"\xff\xd8"):
            return _jpeg_side(image)
        return _webp_side(image) if image.startswith(b"WEBP", 8) else None
    except struct.error:
        return None


def _jpeg_side(image: bytes) -> int | None:
    position = 2
    for _ in range(_MOST_JPEG_SEGMENTS):
        marker, length = struct.unpack_from(">xBH", image, position)
        if marker in _JPEG_FRAMES:
            return int(max(struct.unpack_from(">HH", image, position + 5)))
        position += 1 if marker == 0xFF else 2 + length
    return None


def _webp_side(image: bytes) -> int:
    if image.startswith(b"VP8X", 12):
        return 1 + max(int.from_bytes(side, "little") for side in struct.unpack_from("3s3s", image, 24))
    if image.startswith(b"VP8L", 12):
        sides = int(struct.unpack_from("<I", image, 21)[0])
        return 1 + max(sides & 0x3FFF, sides >> 14 & 0x3FFF)
    return max(int(side) & 0x3FFF for side in struct.unpack_from("<HH", image, 26))


def is_whole(image: bytes) -> bool:
    """False for a file that is cut short or garbled, or no image at all."""
    if image.startswith(b"\x89PNG"):
        return _is_whole_png(image)
    if image.startswith(b"GIF8"):
        return image.endswith(b"\x00;")
    if image.startswith(b"\xff\xd8"):
        return image.rfind(b"\xff\xd9") > image.rfind(b"\xff\xda") > 0  # A thumbnail has an end marker too.
    return image.startswith(b"WEBP", 8) and len(image) >= 8 + int.from_bytes(image[4:8], "little")


def _is_whole_png(image: bytes) -> bool:
    view, position = memoryview(image), 8
    while (end := position + 12 + int.from_bytes(view[position : position + 4])) <= len(image):
        if zlib.crc32(view[position + 4 : end - 4]) != int.from_bytes(view[end - 4 : end]):
            return False
        if image.startswith(b"IEND", position + 4):
            return True
        position = end
    return False
