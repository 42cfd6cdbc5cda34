import json

from hypothesis import given, settings
from hypothesis import strategies as st

from natter.protocol.responses import HEADER_ROOM, fit

LIMIT = 4096
LONG = st.builds(lambda text, times: text * times, st.text(max_size=3), st.integers(0, 5000))
ANYTHING = st.recursive(
    LONG | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(LONG, inner), max_leaves=20
)


def test_what_fits_is_left_alone():
    assert json.loads(fit({"text": "x" * 3000}, LIMIT)) == {"text": "x" * 3000}


@settings(max_examples=20)
@given(LONG, st.dictionaries(LONG, ANYTHING, max_size=5))
def test_anything_is_cut_to_fit_and_keeps_its_ids(text, metadata):
    whole = {"id": "r1", "in_reply_to": ["x" * 256] * 3, "content": [{"text": text}], "metadata": metadata}
    data = fit(whole, LIMIT)
    fitted = json.loads(data)
    assert len(data) <= LIMIT - HEADER_ROOM
    assert (fitted["id"], fitted["in_reply_to"]) == (whole["id"], whole["in_reply_to"])
    assert fitted.get("truncated") or fitted == whole


def test_an_image_is_left_out_whole_but_text_keeps_its_start():
    fitted = json.loads(fit({"url": "data:image/png;base64," + "A" * 9000, "text": "data: " + "x" * 9000}, LIMIT))
    assert fitted["url"].strip().startswith("[cut:")
    assert fitted["text"].startswith("data: xxx")
