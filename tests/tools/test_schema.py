import copy
import socket

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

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


def test_a_schema_that_is_not_of_an_object_is_refused():
    with pytest.raises(ValueError, match="not 'object'"):
        ArgumentSchema(STRING)


@pytest.mark.parametrize(
    ("argument", "good", "bad"),
    [
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a,b"),
        ({"pattern": r"^[+-\d]+$"}, "+-1", ","),
        ({"pattern": r"^[^]{2}$"}, "a\n", "a"),
        ({"pattern": r"^a[]?$"}, "a", "a]"),
        ({"pattern": r"^{\w{2}}$"}, "{ab}", "{a}"),
        ({"pattern": r"^\<a\>$"}, "<a>", "a"),
        ({"pattern": r"^\ud83d\ude00\_$"}, "😀_", "_"),
        ({"pattern": r"^(?!x)[\p{L}\s-']+\Z"}, "é-'", "x"),
        ({"patternProperties": {r"^[\w-.]$": INTEGER}, "additionalProperties": False}, {"-": 1}, {",": 1}),
        ({"type": "string", "nullable": True}, None, []),
        ({"type": "string", "enum": ["a"], "x-nullable": True}, None, "b"),
        ({"$ref": "#/$defs/point", "nullable": True}, None, {}),
        ({"allOf": [POINT], "nullable": True}, None, {}),
        ({"items": {"oneOf": [INTEGER, POINT], "nullable": True}}, [None, 1], [[]]),
        ({"properties": {"nullable": INTEGER}}, {"nullable": 1}, {"nullable": []}),
        ({"maximum": 5, "exclusiveMaximum": True, "minimum": 0, "exclusiveMinimum": False}, 0, 5),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        ({"properties": {"x": {"type": "any", "required": True}}}, {"x": 1}, {}),
        ({"type": "int", "divisibleBy": 2, "$id": "#/properties/v"}, 2, 3),
        ({"type": "String", "required": None}, "a", []),
    ],
)
@pytest.mark.parametrize("draft", [None, "draft-03", "draft-04", "draft-07"])
def test_other_dialects_keep_their_meaning(argument, good, bad, draft):
    given = schema_of(argument) | ({"$schema": f"http://json-schema.org/{draft}/schema#"} if draft else {})
    before = copy.deepcopy(given)
    with capture_logs() as logs:
        schema = ArgumentSchema(given)
    assert schema.check({"v": good}) == {"v": good}
    with pytest.raises(ToolError, match="v"):
        schema.check({"v": bad})
    assert (given, logs) == (before, [])


@pytest.mark.parametrize(
    ("argument", "good"),
    [
        ({"pattern": r"^\Qa.b\E$"}, "a.b"),
        ({"type": "wine"}, "a"),
        ({"minLength": "2"}, "a"),
        ({"required": 1}, {}),
        ({"$ref": "#/components/schemas/missing"}, 1),
        ({"$ref": "other.json"}, 1),
        ({"properties": {"x": "string"}}, {"x": "a"}),
        ({"not": {"pattern": "("}}, "a"),
        ({"if": {"pattern": "("}, "then": False}, "a"),
        ({"oneOf": [{"pattern": "("}, {"pattern": "^a"}]}, "a"),
        ({"patternProperties": {"(": INTEGER}, "additionalProperties": False}, {"a": 1}),
    ],
)
def test_a_keyword_that_cannot_be_checked_costs_only_itself(argument, good):
    given = schema_of(argument)
    given["properties"]["point"] = {"$ref": "#/$defs/point"}
    with capture_logs() as logs:
        schema = ArgumentSchema(given, "open")
    assert schema.check({"v": good}) == {"v": good}
    with pytest.raises(ToolError, match="point"):
        schema.check({"v": good, "point": {}})
    assert jsonschema_rs.meta.is_valid(schema.schema)
    assert [(line["event"], line["tool_name"]) for line in logs] == [("tool_keywords_unchecked", "open")]


def test_what_a_reference_points_to_is_rewritten_wherever_it_is():
    note = {"type": "string", "nullable": True}
    schema = ArgumentSchema(
        schema_of({"$ref": "#/components/schemas/note"}) | {"components": {"schemas": {"note": note}}}
    )
    assert schema.check({"v": None}) == {"v": None}


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        schema = ArgumentSchema(schema_of({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/s.json"}))
        assert schema.schema["properties"] == {"v": {}}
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
