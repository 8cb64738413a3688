import base64
import random
import textwrap
import zlib

import pytest

from proxy.messages.estimate import body_tokens, demand_of
from proxy.messages.outline.read import read_request
from tests.support.blocks import ask, dump, human, model, tool_result, tool_use

PAGE = b"<</Type/Page/Parent 2 0 R>>\n"
PICTURE = random.Random(0).randbytes(50_000)


def packed(objects):
    return b"<< /Type /ObjStm /Filter /FlateDecode >>\nstream\r\n%b\nendstream\n" % zlib.compress(objects)


def document(objects, wrap=str):
    data = base64.b64encode(b"%PDF-1.7\n<< /Type /Pages >>\n" + objects + PICTURE).decode()
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": wrap(data)}}


@pytest.mark.parametrize(
    ("block", "pages"),
    [
        (document(b"<< /Type /Page >>\n" * 80), 80),
        (document(PAGE + packed(PAGE * 50) + packed(PAGE * 29)), 80),
        (document(PAGE * 80, textwrap.fill), 80),
        (document(PAGE * 5000), 600),
        (document(b"<</Type/ObjStm>>stream\nencrypted\nendstream"), 1),
        (document(packed(b" " * 10**7 + PAGE * 80)), 1),
        (document(PAGE * 80, lambda data: data.rstrip("=")[:-4] + "A" * (5 - len(data.rstrip("=")) % 4)), 1),
    ],
    ids=["plain", "compressed", "in lines", "too long", "encrypted", "bomb", "not base64"],
)
def test_a_pdf_counts_by_its_pages(block, pages):
    for messages in [human(block)], [human("Read it"), model(tool_use()), human(tool_result() | {"content": [block]})]:
        body = dump(ask(*messages)).replace(b"/", rb"\/")
        assert demand_of(read_request(body)[0]).prompt_tokens == body_tokens(body)
        assert 0 < body_tokens(body) - 2300 * pages < 200


@pytest.mark.parametrize(("character", "escape"), [(b"+", rb"\u002B"), (b"=", rb"\u003d")], ids=[".NET", "Gson"])
def test_a_file_is_known_however_its_base64_is_escaped(character, escape):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PICTURE).decode()}
    body = dump(ask(human({"type": "image", "source": source}, document(PAGE * 3)))).replace(character, escape)
    assert 0 < demand_of(read_request(body)[0]).prompt_tokens - 1600 - 3 * 2300 < 200


@pytest.mark.parametrize("source", [{"type": "url", "url": "https://a.example/b"}, {"file_id": "f", "type": "file"}])
def test_a_file_that_is_not_in_the_request_counts_as_one_image(source):
    body = dump(ask(human({"type": "image", "source": source}, {"type": "document", "source": source})))
    assert 0 < demand_of(read_request(body)[0]).prompt_tokens - 2 * 1600 < 200


async def test_a_translated_pdf_is_counted_alike(serve, upstream):
    proxy = await serve(upstream, config='providers.chat = {format = "openai-chat", base_url = "${UP}"}')
    counted = await proxy.post(ask(human(document(PAGE * 80)), model="chat/gpt"), "/v1/messages/count_tokens")
    assert 0 < counted.json["input_tokens"] - 2300 * 80 < 200
