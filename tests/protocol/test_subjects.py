import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.protocol.subjects import from_token, is_allowed, to_token


@given(st.text(min_size=1, max_size=60))
def test_a_token_is_one_safe_word_that_leads_back_to_its_id(sender_id):
    token = to_token(sender_id)

    assert re.fullmatch(r"([A-Za-z0-9_-]|%[0-9A-F]{2})+", token)
    assert from_token(token) == sender_id


@pytest.mark.parametrize("sender_id", ["", "x" * 257, "é" * 129])
def test_an_id_has_1_to_256_bytes(sender_id):
    with pytest.raises(ValueError, match="1 to 256"):
        to_token(sender_id)


@pytest.mark.parametrize(
    ("subject", "allowed"),
    [
        ("_INBOX.a.b", True),
        ("shop.ann.receive", True),
        ("_INBOX", False),
        ("shop.ann.receive.more", False),
        ("_INBOX.>", False),
        ("_INBOX..a", False),
        ("_INBOX.a\r\nPUB x 0", False),
        ("_INBOX.a\n", False),
        ("_INBOX." + "a" * 5000, False),
    ],
)
def test_only_a_literal_subject_that_matches_a_pattern_is_allowed(subject, allowed):
    assert is_allowed(subject, ["_INBOX.>", "shop.*.receive"]) == allowed
