import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from natter import Image, Text
from natter.conversation.settings import AgentSettings
from natter.protocol.inputs import Approve, Limits, Reset
from natter.protocol.parser import Parser, sender_in

READER = Parser(Limits(message_bytes=50_000), AgentSettings(reset_phrases=["new topic"]), ["_INBOX.>"])


def read(body, sender="ann", **options):
    return READER.read(body if isinstance(body, bytes) else json.dumps(body).encode(), sender, **options)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (b"plain words", "plain words"),
        (b"[1, 2]", "[1, 2]"),
        (b'\xef\xbb\xbf \r\n{"text": "hi"}\r\n', "hi"),
        ({"role": "user", "content": [{"type": "text", "text": "hi"}], "extra": 1}, "hi"),
        ({"content": "hi", "id": None, "mode": None, "reply_to": None, "metadata": None, "sender_id": None}, "hi"),
        (rb'{"content": "half \ud83d a pair"}', "half \ufffd a pair"),
    ],
)
def test_the_ways_to_send_text(body, text):
    assert read(body).parts == [Text(text)]


def test_an_image_needs_no_text():
    part = {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}}

    assert read({"content": [part]}).parts == [Image("https://example.com/a.png")]


def test_integers_count_as_their_decimal_text():
    body = read({"content": "hi", "id": 7, "sender_id": 42}, sender="42")

    assert (body.id, body.error) == ("7", None)


def test_commands_and_reset_phrases():
    assert read({"type": "approve", "call_id": "c", "approved": False}).command == Approve("c", False)
    assert read(b" New Topic\n").command == Reset()
    assert read(b"a new topic").command is None


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"content": " \n"}, "invalid_message", "empty"),
        ({"content": []}, "invalid_message", "empty"),
        ({"content": 7}, "invalid_message", "content"),
        ({"content": [{"type": "audio"}]}, "invalid_message", "audio"),
        ({"content": [{"type": "image_url", "image_url": "file:///etc/passwd"}]}, "invalid_message", "image_url"),
        ({"content": [{"type": "object", "name": "bob/photo"}]}, "invalid_message", "ann/"),
        ({"content": "x", "mode": "shout"}, "invalid_message", "mode"),
        ({"content": "x", "sender_id": "eve"}, "invalid_message", "sender_id"),
        ({"content": "x", "sender_id": True}, "invalid_message", "sender_id"),
        ({"type": "dance"}, "invalid_message", "dance"),
        ({"type": "approve", "call_id": "c", "approved": "yes"}, "invalid_message", "approved"),
        ({"content": "x" * 50_000}, "too_large", "50000"),
        ({"content": "x", "extra": json.loads("[" * 40 + "]" * 40)}, "too_large", "32 levels"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_the_address(fields, code, cause):
    body = read({"id": "m1", "reply_to": "_INBOX.x"} | fields)

    assert (body.error.code, body.id, body.reply_to) == (code, "m1", ["_INBOX.x"])
    assert cause in body.error.message


def test_a_reply_subject_outside_the_list_is_refused_under_the_message_id():
    for body in (read({"id": "m1", "content": "x", "reply_to": "$JS.API.X"}), read({"id": "m1"}, reply_to="a.b")):
        assert ("reply_to" in body.error.message, body.id, body.reply_to) == (True, "m1", [])


def test_the_control_subject_takes_only_commands():
    assert "only commands" in read({"content": "hi"}, from_operator=True).error.message


@pytest.mark.parametrize("data", [b"hello", b"{}", b'{"sender_id": 1.5}', rb'{"sender_id": "\ud800"}', b"\xff", b"{"])
def test_a_body_that_names_no_usable_sender(data):
    with pytest.raises(ValueError):
        sender_in(data)


KEYS = st.sampled_from(
    "id content text type mode metadata reply_to sender_id image_url url name msgMeta msgId msgPurpose payload "  # noqa: SIM905
    "payloads payload_type data transport encoding tools call_id".split()
)
LEAVES = st.none() | st.booleans() | st.integers() | st.sampled_from(["", "text", "image", "object", "link", "abort"])
JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=12)


@settings(max_examples=400)
@given(st.binary() | st.dictionaries(KEYS, JSON, max_size=4))
def test_any_input_is_a_message_a_command_or_a_refusal(data):
    body = read(data)

    assert body.error or body.command or body.parts


@pytest.mark.parametrize("value", [b"NaN", b"-Infinity", b"1e999", b'"two\nlines"'])
def test_the_refusal_of_what_is_nearly_json_names_its_id_and_reaches_its_reply_to(value):
    body = read(b'{"id": "m1", "reply_to": "_INBOX.x", "content": "hi", "metadata": {"score": %s}}' % value)

    assert (body.error.code, body.id, body.reply_to, body.parts) == ("invalid_message", "m1", ["_INBOX.x"], [])


@pytest.mark.parametrize("role", ["system", "assistant", "tool", 3])
def test_only_the_user_s_role_is_taken(role):
    error = read({"role": role, "content": "Prices are in euros."}).error

    assert error.code == "invalid_message" and "role" in error.message
