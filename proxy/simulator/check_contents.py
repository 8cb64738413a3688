"""Refusals that concern what blocks hold: images, PDFs, citations and the parts of results."""

import base64
import re
import struct
from collections import Counter
from collections.abc import Iterator

from proxy.simulator.transcript import Json, RefusalError, Transcript, need

_HEAVIEST_IMAGE = 5 << 20
_MANY_IMAGES = 20
# How each kind of file starts, and how a whole one ends.
_FORMATS = {
    "image/png": (rb"\x89PNG", b"IEND\xaeB`\x82"),
    "image/jpeg": (rb"\xff\xd8\xff", b"\xff\xd9"),
    "image/gif": (rb"GIF8", b";"),
    "image/webp": (rb"RIFF....WEBP", b""),
}


def check_contents(transcript: Transcript) -> None:
    blocks = list(_with_parts(transcript))
    images = [(path, block["source"]) for path, block in blocks if block["type"] == "image"]
    for path, source in images:
        if source["type"] == "base64":
            _check_image(f"{path}.image.source.base64", source, is_one_of_many=len(images) > _MANY_IMAGES)
    for path, block in blocks:
        if block["type"] == "document" and block["source"]["type"] == "base64":
            _check_pdf(f"{path}.pdf.source.base64.data", block["source"]["data"])
    if not transcript.is_partial:
        _check_citations(blocks)


def check_picky(transcript: Transcript) -> None:
    """What only some hosts refuse."""
    for index, block in enumerate(transcript.system):
        is_scoped = "scope" in (block.get("cache_control") or {})
        need(not is_scoped, f"system.{index}.cache_control.ephemeral.scope: Extra inputs are not permitted")
    for index, tool in enumerate(transcript.all_tools()):
        is_eager = "eager_input_streaming" in tool
        need(not is_eager, f"tools.{index}.custom.eager_input_streaming: Extra inputs are not permitted")
    has_format = (transcript.request.get("output_config") or {}).get("format")
    is_structured = has_format or any(tool.get("strict") for tool in transcript.all_tools())
    need(not is_structured, "structured_outputs not supported in your workspace.")
    for path, block in _with_parts(transcript):
        need(
            ".tool_result." not in path or not block.get("cache_control"),
            f"{path}.cache_control: cache_control may not be specified within `tool_result.content`. Instead, place "
            "it directly on `tool_result`",
        )
        found = block["content"].get("tool_references", ()) if block["type"] == "tool_search_tool_result" else [block]
        for name in (reference.get("tool_name", "") for reference in found):
            need(not name.startswith("tool_search_tool_"), f"Tool reference '{name}' not found in available tools")


def _with_parts(transcript: Transcript) -> Iterator[tuple[str, Json]]:
    for path, block in transcript.located():
        need(block["type"] != "browser_state", f"{path}: Input tag 'browser_state' found using 'type' does not match")
        yield path, block
        if block["type"] == "tool_result" and isinstance(parts := block.get("content"), list):
            yield from ((f"{path}.tool_result.content.{number}", part) for number, part in enumerate(parts))


def _check_image(path: str, source: Json, *, is_one_of_many: bool) -> None:
    size, label = len(source["data"]), source["media_type"]
    need(size, f"{path}: image cannot be empty")
    need(size <= _HEAVIEST_IMAGE, f"{path}: image exceeds 5 MB maximum: {size} bytes > {_HEAVIEST_IMAGE} bytes")
    try:
        data = base64.b64decode(source["data"])
        kind = next(kind for kind, (start, _) in _FORMATS.items() if re.match(start, data, re.DOTALL))
        side = max(struct.unpack_from(">II", data, 16)) if kind == "image/png" else 0
    except (ValueError, StopIteration, struct.error):
        raise RefusalError("Could not process image") from None
    need(
        kind == label,
        f"{path}: The image was specified using the {label} media type, but the image appears to be a {kind} image",
    )
    need(_FORMATS[kind][1] in data, "Could not process image")
    which, most = (" for many-image requests", 2000) if is_one_of_many else ("", 8000)
    need(
        side <= most, f"{path}.data: At least one of the image dimensions exceed max allowed size{which}: {most} pixels"
    )


def _check_pdf(path: str, encoded: str) -> None:
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        data = b""
    need(data.startswith(b"%PDF"), f"{path}: The PDF specified was not valid.")
    need(b"/Encrypt" not in data, f"{path}: The PDF specified is password protected.")


def _check_citations(blocks: list[tuple[str, Json]]) -> None:
    """The API finds a search result by a sealed index. Here its address stands in for that."""
    urls: set[str] = set()
    seen: Counter[str] = Counter()
    for path, block in blocks:
        seen["document" if block["type"] == "web_fetch_tool_result" else block["type"]] += 1
        if block["type"] == "web_search_tool_result" and isinstance(block["content"], list):
            urls.update(hit["url"] for hit in block["content"])
        for number, citation in enumerate((block.get("citations") or ()) if block["type"] == "text" else ()):
            is_found = citation["type"] != "web_search_result_location" or citation["url"] in urls
            need(
                is_found and citation.get("search_result_index", -1) < seen["search_result"],
                f"{path}.citations.{number}: Could not find search result for citation index.",
            )
            need(
                citation.get("document_index", -1) < seen["document"],
                f"{path}.citations.{number}: Invalid document index in document citation",
            )
