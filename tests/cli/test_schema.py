"""`natter schema`, held against real configurations and real traffic."""

import json
import tomllib
from pathlib import Path

import jsonschema_rs
import pytest
import yaml

import natter.demo
from natter.cli.schema import Subject, schema
from tests.agents import look

CONFIGS = sorted((Path(__file__).parents[2] / "config").glob("*.toml"))


def printed(subject, capsys):
    schema(subject)
    document = json.loads(capsys.readouterr().out)
    jsonschema_rs.meta.validate(document)
    return document


def test_the_shipped_configurations_fit_and_wrong_ones_do_not(capsys):
    validator = jsonschema_rs.validator_for(printed(Subject.config, capsys))

    for path in CONFIGS:
        validator.validate(tomllib.loads(path.read_text()))
    for wrong in [{"agnet": {}}, {"agent": {"max_turns": 0}}, {"llm": {"api": "x"}}, {"nats": {"prefix": "a b"}}]:
        assert not validator.is_valid(wrong), wrong


def test_the_sommeliers_evals_fit_and_a_misspelt_check_does_not(capsys):
    validator = jsonschema_rs.validator_for(printed(Subject.evals, capsys))

    validator.validate(yaml.safe_load(Path(natter.demo.__file__).with_name("evals.yaml").read_text()))
    assert not validator.is_valid({"cases": [{"name": "a", "expect": {"contians": "x"}}]})


async def test_what_passes_over_nats_fits_its_definition(rig, capsys):
    document = printed(Subject.protocol, capsys)

    def check(name, *values):
        root = {key: value for key, value in document.items() if key != "anyOf"} | {"$ref": f"#/$defs/{name}"}
        validator = jsonschema_rs.validator_for(root)
        for value in values:
            validator.validate(value)

    await rig.start([look])
    message = {"id": "m1", "content": [{"type": "text", "text": "call look x"}], "thread_id": "t", "metadata": {"a": 1}}
    reply = await rig.ask("ann", **message)
    command = {"id": "c1", "type": "feedback", "entry_id": reply["entry_id"], "score": 1, "thread_id": "t"}
    await rig.ask("ann", **command)
    await rig.ask("ann", type="nonsense")

    check("Message", message)
    check("Command", command)
    check("Reply", *rig.replies)
    check("Event", *rig.events, *rig.deltas)
    check("ErrorResponse", await rig.api("history", "ann", limit=0))
    for verb in ("history", "state", "stats", "schedules", "threads", "memory"):
        check(f"{verb.title()}Response", await rig.api(verb, "ann", thread_id="t"))
    for name, wrong in [
        ("Message", {"id": "m"}),
        ("Command", command | {"score": 5}),
        ("HistoryRequest", {"limit": 0}),
    ]:
        with pytest.raises(jsonschema_rs.ValidationError):
            check(name, wrong)
