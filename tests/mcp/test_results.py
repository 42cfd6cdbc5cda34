import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from natter.agent.messages import Image, Text, text_of
from natter.mcp.results import read_result

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
ENCODED = base64.b64encode(PNG).decode()


def text(value):
    return {"type": "text", "text": value}


@pytest.mark.parametrize(
    ("result", "seen"),
    [
        ({"content": [text("a"), text("b")]}, "a\nb"),
        ({"structuredContent": {"n": 1}}, '{"n":1}'),
        ({"content": [text("Found one.")], "structuredContent": {"n": 1}}, 'Found one.\n{"n":1}'),
        ({"content": [text('{ "n": 1 }')], "structuredContent": {"n": 1}}, '{ "n": 1 }'),
        ({"content": [text("1"), text("2")], "structuredContent": {"result": [1, 2]}}, "1\n2"),
        ({"content": [], "structuredContent": {"result": []}}, '{"result":[]}'),
        ({"content": [], "structuredContent": 0}, "0"),
        ({"content": [text("")]}, "(no output)"),
        ({}, "(no output)"),
        (None, "(no output)"),
        ("bare", "bare"),
        ({"content": "bare"}, "bare"),
        ({"wines": 3}, '{"wines":3}'),
        ({"content": [{"type": "video", "id": 1}]}, '{"type":"video","id":1}'),
        ({"content": [{"type": "audio", "data": "AA", "mimeType": "audio/wav"}]}, "[Audio (audio/wav) was left out.]"),
        ({"content": [{"type": "resource_link", "uri": "a://b", "name": "B"}]}, "[Link to a://b] B"),
        ({"content": [{"type": "resource", "resource": {"uri": "a://b", "text": "hi"}}]}, "[Resource a://b]\nhi"),
        (
            {"content": [{"type": "resource", "resource": {"uri": "a://b", "blob": "aGk=", "mimeType": "text/csv"}}]},
            "[Resource a://b]\nhi",
        ),
        (
            {"content": [{"type": "resource", "resource": {"uri": "a://b", "blob": "aGk="}}]},
            "[Resource a://b (binary, 2 bytes) was left out.]",
        ),
    ],
)
def test_the_model_sees_the_data_once(result, seen):
    read = read_result(result)
    assert (read.content, read.is_error) == ([Text(seen)], False)


LIST = "Cellar list\nBarbera, 12 bottles\n"
RED, WHITE = "Red wines: " + "Barbera, " * 10, "White wines: " + "Arneis, " * 10
SOUND = base64.b64encode(bytes(range(60))).decode()
IMAGE = {"type": "image", "data": ENCODED, "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": SOUND, "mimeType": "audio/wav"}
BLOB = {"type": "resource", "resource": {"uri": "a://b", "blob": SOUND}}
FILE = {"type": "resource", "resource": {"uri": "a://b", "text": LIST}}


@pytest.mark.parametrize(
    ("blocks", "structured"),
    [
        ([text(LIST)], {"content": LIST}),
        ([text(LIST)], {"body": LIST}),
        ([text("ok")], {"content": "ok"}),
        ([text("")], {"content": ""}),
        ([text("a"), text("b")], {"content": "a\nb"}),
        ([text("a"), text("2")], {"result": ["a", 2]}),
        ([text('{"n": 1.0}')], {"result": {"n": 1}}),
        ([text('[{"name": "Barbera"}]')], {"wines": [{"name": "Barbera"}]}),
        ([text(LIST)], {"content": [text(LIST)]}),
        ([FILE], {"content": LIST}),
        *[([block], {"content": [block]}) for block in (IMAGE, AUDIO, BLOB, FILE)],
        ([IMAGE], IMAGE | {"annotations": None, "_meta": None}),
        ([text("A label"), IMAGE], {"result": ["A label", IMAGE | {"annotations": None}]}),
        ([BLOB], {"result": BLOB | {"resource": BLOB["resource"] | {"mimeType": None}}}),
        ([IMAGE], {"result": ENCODED}),
    ],
)
def test_structured_content_that_only_repeats_the_blocks_adds_nothing(blocks, structured):
    assert read_result({"content": blocks, "structuredContent": structured}) == read_result({"content": blocks})


@pytest.mark.parametrize(
    ("blocks", "structured", "added"),
    [
        ([text(LIST)], {"content": LIST, "modified": "Tuesday"}, {"modified": "Tuesday"}),
        ([text(LIST)], {"stderr": LIST, "code": 1}, {"stderr": "[shown above]", "code": 1}),
        ([text("ok")], {"status": "ok", "id": 7}, {"status": "ok", "id": 7}),
        ([text("3")], {"deleted": 3}, {"deleted": 3}),
        ([text("a")], {"result": ["a", "b"]}, {"result": ["a", "b"]}),
        (
            [text(f"Found:\n{RED}"), text(WHITE)],
            {"new": WHITE, "old": RED},
            {
                "new": "[shown above: White wines: Arneis, Arn…is, Arneis, ]",
                "old": "[shown above: Red wines: Barbera, Barb…a, Barbera, ]",
            },
        ),
        (
            [AUDIO],
            {"sound": SOUND, "seconds": 2},
            {"sound": "[60 bytes of base64 data, not shown as text]", "seconds": 2},
        ),
    ],
)
def test_what_only_structured_content_says_is_kept(blocks, structured, added):
    said = text_of(read_result({"content": blocks, "structuredContent": structured}).content)
    assert json.loads(said.rpartition("\n")[2]) == added


@pytest.mark.parametrize(
    "result",
    [
        {"structuredContent": {"clip": AUDIO}},
        {"content": [text(json.dumps({"file": BLOB}))], "structuredContent": {"file": BLOB}},
        {"content": [{"type": "video", "data": SOUND, "mimeType": "video/mp4"}]},
        {"content": [{"type": "resource_link", "uri": f"data:application/gzip;base64,{SOUND}"}]},
        {"content": [text(f"![chart](data:image/svg+xml;base64,{SOUND})")]},
        {"content": [text(SOUND * 60)]},
        {"file": SOUND * 60},
    ],
)
def test_base64_is_never_text(result):
    said = text_of(read_result(result).content)
    assert SOUND[:20] not in said and "bytes of base64 data" in said


@pytest.mark.parametrize("word", [SOUND * 10, "ACGT" * 2000, "0a1f" * 2000], ids=["cursor", "genome", "hex"])
def test_what_only_looks_like_base64_stays(word):
    assert read_result({"content": [text(word)]}).content == [Text(word)]


def test_an_image_that_is_only_in_structured_content_is_shown_as_an_image():
    encoded = base64.b64encode(PNG * 4).decode()
    note, image = read_result({"structuredContent": {"a": encoded, "b": f"data:image/png;base64,{encoded}"}}).content
    assert image == Image.from_bytes(PNG * 4) and encoded[:20] not in note.text
    assert read_result({"content": [text(encoded)]}).content[1:] == [image]
    assert read_result({"structuredContent": {"preview": f"{encoded[:40]}..."}}).content[1:] == []


def test_a_failure_keeps_its_data():
    read = read_result({"isError": True, "content": [text("No.")], "structuredContent": {"stock": 0}})
    assert (text_of(read.content), read.is_error) == ('No.\n{"stock":0}', True)
    assert "failed" in text_of(read_result({"isError": True}).content)


def test_an_image_is_typed_by_its_bytes_and_a_corrupt_one_is_left_out():
    blocks = [
        {"type": "image", "data": ENCODED, "mimeType": "image/jpeg"},
        {"type": "resource", "resource": {"uri": "a://b", "blob": ENCODED}},
        {"type": "image", "data": "not an image", "mimeType": "image/png"},
    ]
    *images, note = read_result({"content": blocks}).content
    assert images == [Image.from_bytes(PNG)] * 2 and "left out" in note.text


def test_a_request_for_input_is_an_error_that_quotes_the_question():
    question = {"method": "elicitation/create", "params": {"message": "Which card?"}}
    read = read_result({"resultType": "input_required", "inputRequests": {"card": question}})
    assert read.is_error and "more input" in text_of(read.content) and "Which card?" in text_of(read.content)
    assert read_result({"resultType": "task"}).is_error


WORDS = (
    "content structuredContent isError resultType _meta inputRequests params type text data resource blob uri result"
)
values = st.recursive(
    st.sampled_from([None, True, 0, "", "é", ENCODED, "text", "image", "resource", "resource_link", "input_required"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS.split()), inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=200)
@given(values | st.builds(lambda blocks: {"content": blocks}, values))
def test_any_json_gives_content_that_a_provider_accepts(result):
    content = read_result(result).content
    assert content and all(isinstance(part, Image) or part.text.strip() for part in content)


@pytest.mark.parametrize("written", [str, json.dumps, lambda lines: lines.replace("\n", "\r\n")])
def test_a_file_whose_base64_is_broken_into_lines_is_left_out_whole(written):
    lines = base64.encodebytes(b"%PDF-" + bytes(295)).decode().strip()

    said = text_of(read_result({"content": [text(written(lines))]}).content)

    assert said.strip('"') == "[300 bytes of base64 data, not shown as text]"
