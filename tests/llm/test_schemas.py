import copy
import json

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.llm.schemas import acceptable_schema, with_acceptable_arguments

NUMBER, STRING, NULL = {"type": "number"}, {"type": "string"}, {"type": "null"}
ADDRESS = {"type": "object", "properties": {"postcode": STRING}, "required": ["postcode"]}


def sent(argument, form="full", **top):
    return acceptable_schema({"properties": {"x": argument}, **top}, form)["properties"]["x"]


def test_a_tuple_of_an_older_draft_keeps_its_meaning():
    pair = sent({"type": "array", "items": [NUMBER, STRING], "additionalItems": False})
    assert pair["items"] == {"anyOf": [NUMBER, STRING]}
    validator = jsonschema_rs.Draft202012Validator(pair)
    assert [validator.is_valid(value) for value in ([1, "a"], ["a", 1], [1, "a", 2])] == [True, False, False]


def test_the_spellings_of_older_drafts_are_changed_but_not_in_names_or_values():
    bounded = {"id": "n", "minimum": 0, "exclusiveMinimum": True, "maximum": 9, "exclusiveMaximum": False}
    assert sent(bounded | {"required": True}) == {"exclusiveMinimum": 0, "maximum": 9}
    assert sent(NUMBER | {"maximum": float("inf"), "description": None}) == NUMBER
    assert sent({"type": [STRING, NUMBER]}, "plain") == {}
    schema = {"type": "object", "properties": {"id": STRING, "pattern": {"default": {"id": 1, "items": []}}}}
    assert acceptable_schema(schema | {"$schema": "http://json-schema.org/draft-04/schema#"}) == schema


@pytest.mark.parametrize("pattern", [r"^\p{L}+$", r"^(?!\.)\w+$", r"(?<y>\d)", r"^[^\0]*$", "[[:alpha:]]", r"[\w-.]"])
def test_a_pattern_that_some_engine_refuses_is_told_in_words(pattern):
    assert sent({"pattern": pattern, "description": "A name."}) == {"description": f"A name. (pattern: {pattern})"}


def test_a_common_pattern_stays_and_one_for_names_takes_its_prohibition_along():
    assert sent({"pattern": r"^(?:\d{4})-[a-z]+$"}) == {"pattern": r"^(?:\d{4})-[a-z]+$"}
    assert sent({"patternProperties": {r"\p{L}": STRING}, "additionalProperties": False}).keys() == {"description"}


@pytest.mark.parametrize(
    ("reference", "top"),
    [
        ("#/$defs/A/items/0", {"$defs": {"A": {"items": [ADDRESS]}}}),
        ("#/components/a~1b%20c", {"components": {"a/b c": ADDRESS}}),
        ("#home", {"$defs": {"A": ADDRESS | {"$anchor": "home"}}}),
        ("home.json", {"$defs": {"A": ADDRESS | {"$id": "https://example.com/home.json"}}}),
    ],
)
def test_an_unusual_reference_is_replaced_by_its_target(reference, top):
    assert sent({"$ref": reference}, **top) == ADDRESS


@pytest.mark.parametrize("form", ["plain", "grammar"])
def test_a_cycle_is_shown_once_to_those_that_follow_no_reference(form):
    node = {"type": "object", "properties": {"name": STRING, "next": {"$ref": "#/$defs/Node"}}}
    tree = sent({"allOf": [{"$ref": "#/$defs/Node"}], "description": "A list."}, form, **{"$defs": {"Node": node}})
    assert (tree["description"], tree["properties"]["name"]) == ("A list.", STRING)
    assert (tree["properties"]["next"]["type"], tree["properties"]["next"]["properties"]) == ("object", {})


def test_references_that_multiply_and_endless_nesting_stay_small():
    defs = {f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}} for n in range(60)}
    assert len(json.dumps(sent({"$ref": "#/$defs/d0"}, "plain", **{"$defs": defs}))) < 20_000
    deep = STRING
    for _ in range(2000):
        deep = {"type": "array", "items": deep}
    assert len(json.dumps(sent(deep))) < 2000


def test_alternatives_at_the_top_keep_every_form_of_an_argument_and_their_conditions():
    add = {"properties": {"do": {"const": "add"}, "n": NUMBER}, "required": ["do", "n"]}
    clear = {"properties": {"do": {"const": "clear"}}, "required": ["do"]}
    top = acceptable_schema({"$ref": "#/$defs/Any", "$defs": {"Any": {"oneOf": [add, clear]}}})
    assert top["properties"] == {"do": {"anyOf": [{"const": "add"}, {"const": "clear"}]}, "n": NUMBER}
    assert '{"const": "add"}}, "required": ["do", "n"]' in top["description"]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (True, {}),
        ({"const": "a", "title": "A"}, {"type": "string", "enum": ["a"]}),
        ({"enum": [1, 2]}, {"type": "integer", "description": "(enum: [1, 2])"}),
        ({"anyOf": [STRING, NULL]}, STRING | {"description": "(nullable: true)"}),
        ({"type": ["string", "number"]}, {"anyOf": [STRING, NUMBER]}),
        ({"oneOf": [STRING, NUMBER]}, {"anyOf": [STRING, NUMBER]}),
        ({"anyOf": [{"not": {}}, STRING]}, STRING),
        (STRING | {"format": "uri", "maxLength": 9}, STRING | {"description": "(format: uri; maxLength: 9)"}),
        (ADDRESS | {"required": ["postcode", "absent"], "additionalProperties": False}, ADDRESS),
    ],
)
def test_the_plain_form_tells_in_words_what_it_has_no_keyword_for(argument, expected):
    assert sent(argument, "plain") == expected


def test_a_grammar_gets_no_long_repetition_and_leaves_a_free_object_free():
    assert sent(STRING | {"maxLength": 10_000}, "grammar") == STRING | {"description": "(maxLength: 10000)"}
    assert sent({"type": "object"}, "grammar")["additionalProperties"] is True
    assert sent({"type": "object", "additionalProperties": NUMBER}, "grammar")["additionalProperties"] == NUMBER


LEAVES = [
    *(True, False, {}, NUMBER, NULL, ADDRESS, {"type": ["array", "object", "null"]}, {"enum": [1, "", None]}),
    *({"$ref": target} for target in ("#", "#/$defs/A", "#/properties/a", "#nowhere")),
    *({"const": None}, {"pattern": r"\p{L}"}, {"required": ["a", "$b"]}, {"type": "array", "maxItems": 1}),
]


def nested(children):
    maps = st.dictionaries(st.sampled_from(["a", "$b", "type"]), children, max_size=2)
    lists = st.lists(children, min_size=1, max_size=2)
    keywords = dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lists)
    keywords |= {"properties": maps, "items": children | lists, "additionalProperties": children, "not": children}
    one = st.one_of([st.fixed_dictionaries({key: values}) for key, values in keywords.items()])
    return st.builds(lambda *parts: parts[0] | parts[1] | parts[2], st.sampled_from(LEAVES[2:]), one, one)


SCHEMAS = st.recursive(st.sampled_from(LEAVES), nested, max_leaves=8)


@given(top=nested(SCHEMAS), defined=SCHEMAS)
def test_every_form_of_any_schema_is_a_valid_one_and_the_original_is_untouched(top, defined):
    schema = top | {"$defs": {"A": defined}}
    original = copy.deepcopy(schema)
    for form in ("full", "grammar", "plain"):
        result, _ = with_acceptable_arguments(acceptable_schema(schema, form))
        jsonschema_rs.meta.validate(result)
        assert result["type"] == "object" and not result.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}
        assert "$b" not in result["properties"]
        assert form == "full" or '"$ref":' not in json.dumps(result)
    assert schema == original
