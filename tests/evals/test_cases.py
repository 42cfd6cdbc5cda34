import json
import re
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from natter import ConfigError
from natter.evals.cases import Case, Expect, ExpectedCall, Recording, Suite, Turn, dump_suite, find_files, load_suite
from natter.evals.checks import Call, Exchange, failed_checks

TEXT = st.text() | st.sampled_from(["No", "null", "1e3", "007", "10:30", "2026-01-02", "True", "a: b", " x\n", "~"])
NUMBERS = st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    TEXT | NUMBERS | st.booleans() | st.none(), lambda one: st.lists(one) | st.dictionaries(TEXT, one), max_leaves=6
)


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "cases.yaml").write_bytes(text.encode(encoding))
    return load_suite(tmp_path / "cases.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_stays_as_it_was_typed(tmp_path, encoding):
    text = """
cases:
  - name: 2026
    approve: No
    turns:
      - say: No
        expect:
          contains: [18.50, 10:30, Rosé]
          calls: [{tool: book, arguments: {country: NO, day: 2026-01-02, zip: 01234, seats: 2, window: True}}]
"""
    arguments = {"country": "NO", "day": "2026-01-02", "zip": "01234", "seats": 2, "window": True}
    expect = Expect([ExpectedCall("book", arguments)], contains=["18.50", "10:30", "Rosé"])

    suite = load(tmp_path, text.replace("\n", "\r\n"), encoding)

    assert suite == Suite([Case("2026", approve=False, turns=[Turn("No", expect=expect)])])


def test_a_merge_key_fills_in_what_a_mapping_leaves_out(tmp_path):
    text = """
cases:
  - &first {name: a, metadata: &gold {plan: gold, seats: 2}, turns: [{say: Hi}]}
  - {name: b, <<: *first, metadata: {<<: [{seats: 3}, *gold], "<<": text}}
"""
    metadata = {"plan": "gold", "seats": 3, "<<": "text"}

    assert load(tmp_path, text).cases[1] == Case("b", metadata=metadata, turns=[Turn("Hi")])
    with pytest.raises(ConfigError, match="line 1: `<<` takes a mapping"):
        load(tmp_path, "<<: first")


def test_json_may_have_tabs_nulls_and_escapes(tmp_path):
    case = {"name": "a", "customer": None, "turns": [{"say": "\tRosé 🍷"}]}
    (tmp_path / "cases.json").write_text(json.dumps({"cases": [case]}, indent="\t"))

    assert load_suite(tmp_path / "cases.json") == Suite([Case("a", turns=[Turn("\tRosé 🍷")])])


@settings(max_examples=60)
@example(said="a\x85b", result={"\u2028": "\x85\n"})
@given(TEXT.filter(str.strip), JSON)
def test_what_is_written_reads_back_the_same(tmp_path_factory, said, result):
    suite = Suite([Case("a", turns=[Turn(said, tools=[Recording("look", result)])])])

    assert load(tmp_path_factory.getbasetemp(), dump_suite(suite)) == suite


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ("say: hi\n      expcet: {}", r"line 5: cases\[0\].turns\[0\].expcet: unknown key"),
        ("say: hi\n      say: ho", "line 5 repeats a key"),
        ("say: hi: there", "line 4: not valid YAML"),
        ("say: ' '", "line 4: .*say: it is empty"),
        ("say: hi\n      expect: {matches: '('}", "line 5: .*not a regular expression"),
        ("say: hi\n      expect: {data_schema: {type: 5}}", "`data_schema` is not a JSON Schema"),
        ("say: hi\n      expect: {contains: [a: b]}", "in quotes"),
        ("say: hi\n  - name: a\n    turns: [{say: ho}]", "two cases are named 'a'"),
        ("say: hi\n  - name: b", "line 5: .*needs `turns`"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, turn, cause):
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path, f"cases:\n  - name: a\n    turns:\n    - {turn}\n")


def test_the_manuals_examples_load(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/evals.md").read_text(), re.S)

    assert [len(load(tmp_path, text).cases) for text in examples] == [1, 1]


def test_a_folder_stands_for_its_files_of_cases(tmp_path):
    for name in ("b.YAML", "a.json", ".hidden.yaml", "natter.schema.json", "notes.txt"):
        (tmp_path / name).touch()

    assert [path.name for path in find_files([tmp_path])] == ["a.json", "b.YAML"]


@pytest.mark.parametrize(
    ("expect", "failure"),
    [
        (Expect(calls=["find", ExpectedCall("buy", {"wine": {"id": 8.0}})], not_calls=["refund"]), None),
        (Expect(contains="TWO  bottles", not_contains=["three"], matches=r"€\d+", data={"ok": True}), None),
        (Expect(calls=["buy", "find"]), "find was not called, not in this order"),
        (Expect(calls=["find", "find"]), "find was not called"),
        (Expect(calls=[ExpectedCall("find", {"max": 20})]), 'find {"max":20} was not called, only with {"max":30}'),
        (Expect(calls=[ExpectedCall("find", schema={"properties": {"max": {"maximum": 25}}})]), "was not called"),
        (Expect(not_calls=["buy"]), "buy was called"),
        (Expect(contains="three"), "does not contain 'three'"),
        (Expect(not_contains="two"), "contains 'two'"),
        (Expect(matches="^bottles"), "does not match"),
        (Expect(data={"ok": 1}), "which lacks"),
        (Expect(data_schema={"required": ["total"]}), "total"),
        (Expect(agent="billing"), "the agent is default, not billing"),
        (Expect(error="blocked"), "not the error blocked"),
    ],
)
def test_checks(expect, failure):
    calls = [Call("find", {"max": 30}), Call("buy", {"wine": {"id": 8, "name": "x"}, "bottles": 2})]
    failures = list(failed_checks(expect, [Exchange("hi", calls, "Two\nbottles, €34.", {"ok": True, "n": 2})]))

    assert len(failures) == bool(failure) and all(failure in one for one in failures)
