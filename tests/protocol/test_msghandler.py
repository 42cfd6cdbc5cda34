import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.protocol import msghandler
from natter.protocol.msghandler import Payload


def first(**payload):
    return msghandler.decode(json.dumps({"payloads": [{"dataname": "msg", **payload}]}).encode()).first()


@given(st.binary())
def test_any_bytes_survive_the_round_trip(data):
    wire = msghandler.encode([Payload.of("msg", "binary", data)], send_to="a.b", purpose="chat")
    assert msghandler.decode(wire).first().read() == data
    assert json.loads(wire)["payloads"][0]["size"] == len(data)


def test_an_answer_keeps_the_correlation_and_names_the_question():
    asked = msghandler.decode(
        {"correlation_id": "c", "msg_id": "m", "sender_id": 938, "reply_to": None, "payloads": []}
    )
    answer = json.loads(msghandler.encode([], send_to="a.b", purpose="chat", answering=asked))
    assert (answer["correlation_id"], answer["reply_to_msg_id"], answer["receiver_id"]) == ("c", "m", "938")
    assert answer["msg_id"] not in ("", "m")


@pytest.mark.parametrize(
    "payload",
    [
        {"data": "eyJhIjoxfQ=="},
        {"data": "eyJhI\njoxfQ", "encoding": None, "size": "many"},
        {"data": "eyJhIjoxfQ==", "encoding": "json"},
        {"data": '{"a":1}', "encoding": "json"},
        {"data": '{"a":1}', "encoding": "none"},
        {"data": {"a": 1}, "encoding": "json"},
    ],
)
def test_a_dictionary_is_read_however_it_was_encoded(payload):
    assert json.loads(first(**payload).read()) == {"a": 1}


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        ({"data": "é!"}, "not valid base64"),
        ({"data": "http://files.example/1", "transport": "link"}, "transport 'link'"),
    ],
)
def test_an_unreadable_payload_is_named_with_the_cause(payload, cause):
    with pytest.raises(ValueError, match=f"'msg'.*{cause}"):
        first(**payload).read()


def test_a_link_is_handed_to_the_caller():
    assert first(data="http://files.example/1", transport="link").link == "http://files.example/1"
    assert first(data="aGVsbG8=").link is None


@pytest.mark.parametrize("data", [b"", b"[]", b"{}", b'{"payloads": [1]}', b'{"payloads": []}'])
def test_anything_else_is_refused(data):
    with pytest.raises(ValueError, match="msghandler envelope"):
        msghandler.decode(data).first()
