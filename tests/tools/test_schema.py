import copy
import socket

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from natter.agent.errors import ToolError
from natter.tools.schema import ArgumentSchema

INTEGER, STRING, NULL = {"type": "integer"}, {"type": "string"}, {"type": "null"}
POINT = {"type": "object", "properties": {"x": INTEGER, "0": INTEGER, "note": STRING}, "required": ["x"]}
SHAPES = {
    "oneOf": [
        {"properties": {"kind": {"const": "a"}, "x": INTEGER}, "type": "object"},
        {"properties": {"kind": {"const": "b"}, "x": {"type": "boolean"}}, "type": "object"},
    ]
}


def schema_of(argument):
    return {"properties": {"v": argument}, "$defs": {"point": POINT}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("argument", "given_", "meant"),
    [
        (INTEGER, "3", 3),
        (INTEGER, " 3.0", 3),
        ({"type": "number"}, "3", 3),
        ({"type": "number"}, "2.5", 2.5),
        ({"type": "boolean"}, "true", True),
        ({"type": "boolean"}, "False", False),
        (STRING, 2019, "2019"),
        (STRING, "3", "3"),
        ({"type": ["string", "integer"]}, "3", "3"),
        ({"enum": ["red", "white"]}, "Red", "red"),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "array", "items": INTEGER}, '[1, "2"]', [1, 2]),
        ({"$ref": "#/$defs/point"}, '{"x": "1", "0": "2", "note": null}', {"x": 1, "0": 2}),
        ({"anyOf": [{"$ref": "#/$defs/point"}, NULL]}, {"x": "1"}, {"x": 1}),
        ({"anyOf": [INTEGER, NULL]}, "null", None),
        ({"anyOf": [INTEGER, NULL]}, None, None),
        (SHAPES, {"kind": "a", "x": "1"}, {"kind": "a", "x": 1}),
    ],
)
def test_a_slip_with_one_reading_is_mended(argument, given_, meant):
    assert repr(ArgumentSchema(schema_of(argument)).check({"v": given_})) == repr({"v": meant})


def test_null_for_an_optional_argument_counts_as_left_out():
    assert ArgumentSchema(POINT).check({"x": 1, "note": None}) == {"x": 1}


@pytest.mark.parametrize(
    ("argument", "given_", "complaint"),
    [
        (INTEGER, "3.5", 'v: .*"integer"'),
        (INTEGER, True, 'v: .*"integer"'),
        ({"type": "boolean"}, "1", 'v: .*"boolean"'),
        (STRING, 1.10, 'v: .*"string"'),
        ({"type": "array"}, "a, b", 'v: .*"array"'),
        ({"enum": ["red", "RED"]}, "Red", 'v: .*"red"'),
        ({"type": "integer", "maximum": 5}, "6", "v: .*maximum of 5"),
        ({"type": "array", "items": POINT}, [{"x": 1}, {"x": []}], r"v\[1\]\.x: "),
        (POINT, {"x": None}, 'v: "x" is a required'),
        ({"anyOf": [POINT, NULL]}, {"x": "one"}, r'v\.x: .*"integer"'),
        ({"anyOf": [INTEGER, NULL]}, "one", 'v: .*"integer".*"null"'),
    ],
)
def test_a_wrong_argument_is_named(argument, given_, complaint):
    with pytest.raises(ToolError, match=complaint):
        ArgumentSchema(schema_of(argument)).check({"v": given_})


def test_complaints_stay_short_whatever_was_sent():
    with pytest.raises(ToolError) as refusal:
        ArgumentSchema(schema_of({"items": INTEGER})).check({"v": ["x" * 1000] * 5000, "y" * 9000: 1})
    assert len(str(refusal.value)) < 1500


@pytest.mark.parametrize("broken", [{"type": "string"}, {"required": 1}, schema_of({"$ref": "#/$defs/missing"})])
def test_a_broken_schema_is_refused(broken):
    with pytest.raises(ValueError, match=r"\w"):
        ArgumentSchema(broken)


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(ValueError, match=r"s\.json"):
            ArgumentSchema(schema_of({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/s.json"}))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_schema_in_an_older_draft_that_does_not_say_so_works():
    schema = ArgumentSchema({"properties": {"v": {"minimum": 0, "exclusiveMinimum": True}}})
    with pytest.raises(ToolError, match="v: "):
        schema.check({"v": 0})


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["1", "a", "null", '{"x":"1"}', "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["x", "0", "00", "kind", "note"]), inner)
    ),
    max_leaves=6,
)
schemas = st.recursive(
    st.sampled_from([INTEGER, STRING, NULL, POINT, SHAPES, {"enum": [1, "a"]}, False]),
    lambda inner: (
        st.builds(lambda items: {"type": "array", "items": items}, inner)
        | st.builds(lambda other: {"additionalProperties": other}, inner)
        | st.builds(lambda other: {"propertyNames": other}, inner)
        | st.builds(lambda key, parts: {key: parts}, st.sampled_from(["anyOf", "allOf"]), st.lists(inner, min_size=1))
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(schemas, values)
def test_arguments_come_out_valid_or_are_refused_and_the_original_is_kept(argument, value):
    arguments = {"v": value}
    before = repr(copy.deepcopy(arguments))
    try:
        assert jsonschema_rs.is_valid(schema_of(argument), ArgumentSchema(schema_of(argument)).check(arguments))
    except ToolError as error:
        assert "v" in str(error).removeprefix("Invalid")
    assert repr(arguments) == before
