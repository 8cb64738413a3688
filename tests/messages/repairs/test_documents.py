import base64

import pytest

from tests.support.blocks import DOCUMENT, OPUS, ask, dump, human, marked, model, notice, tool_result, tool_use
from tests.support.mending import healed, sent


def pdf(data):
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(data).decode()}
    return {"type": "document", "source": source}


EARLIER, LATER = pdf(b"%PDF-1.7 earlier %%EOF"), pdf(b"%PDF-1.7 later %%EOF")


def holds(request, document):
    return dump(document["source"]) in dump(request)


@pytest.mark.parametrize("bad", [pdf(b"<html>"), pdf(b""), pdf(b"%PDF-1.7 /Encrypt 5 0 R %%EOF")])
@pytest.mark.parametrize("in_a_result", [False, True])
def test_an_unreadable_pdf_gives_way_to_text_and_others_stay(bad, in_a_result):
    blocks = [marked(bad), LATER]
    last = human(tool_result(content=blocks)) if in_a_result else human(tool_result(), *blocks)
    request = ask(human(EARLIER, DOCUMENT), model(tool_use()), last)
    accepted, lessons, resends = healed(request)
    assert resends == 1 and [holds(accepted, one) for one in (EARLIER, bad, LATER)] == [True, False, True]
    assert b"A PDF was left out" in dump(accepted) and b"cache_control" in dump(accepted)
    later = sent(ask(*request["messages"], model("OK"), human(pdf(b"%PDF-1.7 new"))), lessons=lessons)
    assert later["messages"][:3] == accepted["messages"] and later["messages"][-1] == human(pdf(b"%PDF-1.7 new"))


DAMAGED = pdf(b"%PDF-1.7 damaged %%EOF")
THIRD_TURN = model("OK"), human(DAMAGED), model("OK"), human(LATER)


@pytest.mark.parametrize(
    ("path", "asked"),
    [
        pytest.param("0.content.1", ask(human(EARLIER), human(DAMAGED, LATER)), id="merged turns"),
        pytest.param("3.content.0", ask(human(EARLIER), human("More"), *THIRD_TURN), id="each message counted"),
        pytest.param(
            "2.content.0",
            ask(human(EARLIER), notice("Note"), *THIRD_TURN, model=OPUS),
            id="a system message counted with the turn before it",
        ),
    ],
)
def test_a_pdf_that_looks_sound_is_found_by_the_errors_path(path, asked):
    error = f"messages.{path}.pdf.source.base64.data: The PDF specified was not valid."
    accepted, _, resends = healed(asked, host=lambda got: error if holds(got, DAMAGED) else None)
    assert resends == 1 and holds(accepted, EARLIER) and holds(accepted, LATER)
