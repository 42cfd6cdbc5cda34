import asyncio
import itertools
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest

import natter.demo
from natter import ConfigError, tool
from natter.agent.settings import to_section
from natter.demo.model import scripted_model
from natter.demo.shop import open_shop
from natter.evals.cases import Suite, load_suite
from natter.evals.recording import Recorded
from natter.evals.runner import Options, run_suites
from natter.runtime.config import Config, load_config
from natter.runtime.store import JetStreamStore
from natter.testing import ToolServer, call, fail
from tests.agents import Gate, look
from tests.cli.program import HOSTILE
from tests.cli.program import natter as command
from tests.conversation.test_agents import HELPED, delegating, prompt_of
from tests.demo.support import stock
from tests.rig import echo, user_texts

ROOT = Path(__file__).parents[2]


async def results_of(rig, suite, options=(), **sections):
    config, suites = to_section(rig.sections(**sections), Config), {"file": msgspec.convert(suite, Suite)}
    return (await run_suites(suites, config, None, Options(**dict(options)), lambda *_: None)).cases


async def failures_of(rig, suite, options=(), **sections):
    return [trial.failures for case in await results_of(rig, suite, options, **sections) for trial in case.trials]


def case(*turns, name="a", **fields):
    return {"name": name, "turns": [{"say": one} if isinstance(one, str) else one for one in turns], **fields}


async def test_tools_answer_from_recordings_and_only_a_read_only_one_may_run(rig):
    gate = Gate()
    await rig.serve_tools(gate.tool, look)
    recorded = [{"tool": "write", "result": "first"}, {"tool": "write", "result": {"n": 2}}]
    suite = {
        "live": ["look"],
        "tools": [{"tool": "write", "arguments": {"value": "y"}, "result": "no room", "is_error": True}],
        "cases": [
            case(*["call write x"] * 3, "call look x", name="in order", tools=recorded),
            case("call write y", {"say": "call write y", "approve": False}, name="shared and denied"),
            case("call write z", name="missing"),
        ],
    }

    ordered, denied, missing = [one.trials[0] for one in await results_of(rig, suite, tools={"approval": ["write"]})]

    assert [one.calls[0].result for one in ordered.exchanges] == ["first", '{"n":2}', '{"n":2}', "look(x)"]
    assert [one.calls[0].result[:25] for one in denied.exchanges] == ["no room", "The call was not approved"]
    assert [ordered.failures, missing.failures] == [[], ['there is no recording for the call write {"value":"z"}']]
    assert not gate.started
    for wrong, cause in [
        ({"live": ["write"]}, "'write' is not a read-only"),
        ({"cases": [case("hi", expect={"not_calls": ["wirte"]})]}, "no tool 'wirte'"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            await results_of(rig, suite | wrong)


async def test_each_conversation_has_its_own_memory_and_a_case_passes_at_its_rate(rig):
    answers = itertools.cycle(["yes", "yes", "yes", "no"])
    rig.model.script = lambda request: (
        next(answers) if request["messages"][-1]["role"] == "tool" else call("remember", {"text": "Likes red."})
    )
    suite = {"cases": [case({"say": "hi", "expect": {"contains": "yes"}})]}

    for rate, passed in [(0.75, True), (0.8, False)]:
        [result] = await results_of(
            rig, suite, {"repeat": 4, "parallel": 1, "min_pass_rate": rate}, memory={"enabled": True}
        )
        assert (result.passed, [bool(trial.failures) for trial in result.trials]) == (passed, [False] * 3 + [True])
    assert {tuple(user_texts(request)) for request in rig.model.requests} == {("hi",)}


async def test_errors_data_and_timeouts(rig):
    async def model(request):
        said = user_texts(request)[-1]
        await asyncio.sleep(60 if said == "slow" else 0)
        return fail(400) if said == "bad" else '{"wine": "Barbera", "bottles": 6}'

    rig.model.script = model
    order = {"say": "order", "output_schema": {"type": "object"}, "expect": {"data": {"bottles": 6}}}
    cases = [
        case(order),
        case({"say": "bad", "expect": {"error": "llm_rejected"}}, name="b"),
        case("bad", "on", name="c"),
    ]

    structured, expected, [unexpected] = await failures_of(rig, {"cases": cases})

    assert structured == expected == [] and unexpected.startswith("turn 1: the reply is the error llm_rejected")
    assert await failures_of(rig, {"cases": [case("slow")]}, {"timeout_s": 0.05}) == [
        ["the case took more than 0.05 s"]
    ]


@pytest.mark.parametrize(
    ("customer", "verdict", "failures"),
    [
        (["one", "two", "Thanks! [DONE]"], "It did.\n**Verdict: PASS**", []),
        (
            ["one", "[give up]"],
            "Rude.\nVERDICT: FAIL",
            ["the customer gave up", "the judge failed 'It is kind.': Rude."],
        ),
        (["one", "two", "three"], "VERDICT: PASS", ["the customer did not reach the goal in 2 turns"]),
        (
            ["one", "[DONE]"],
            "VERDICT: PASS, or not",
            ["the judge's model failed: its answer ends in no verdict: 'VERDICT: PASS, or not'"],
        ),
    ],
)
async def test_a_model_plays_the_customer_and_another_judges(rig, customer, verdict, failures):
    def model(request):
        if request["model"] == "actor":
            assert "A cook." in prompt_of(request) and "Get wine." in prompt_of(request)
            return customer[len(user_texts(request)) - 1]
        return verdict if request["model"] == "referee" and "heard one" in user_texts(request)[0] else echo(request)

    rig.model.script, llm = model, rig.sections()["llm"]
    played = case(customer={"persona": "A cook.", "goal": "Get wine.", "max_turns": 2}, expect={"judge": "It is kind."})
    models = {"a": llm | {"model": "actor"}, "r": llm | {"model": "referee"}}

    assert await failures_of(rig, {"cases": [played]}, {"customer": "a", "judge": "r"}, models=models) == [failures]


async def test_a_stored_conversation_becomes_a_case_that_compares_two_configurations(rig, tmp_path):
    @tool
    async def write(value: str) -> dict[str, str]:
        """Writes."""
        written.append(value)
        return {"written": value}

    written, rig.model.script = [], lambda request: "No." if "Refuse" in prompt_of(request) else delegating(request)
    await rig.serve_tools(write)
    service = await rig.start(**HELPED)
    await rig.answer("ann", f"call write {HOSTILE}", thread_id="t")
    await rig.answer("ann", "ask call write deep", thread_id="t")
    await rig.stop(service)
    flags = ["--thread", "t", "--definitions", "--nats", rig.nats_url, "--prefix", rig.prefix]
    async with command("sessions", "case", "ann", *flags) as program:
        assert await program.finish() == 0, program.output
    (tmp_path / "ann.yaml").write_text(program.output)
    old = f'[llm]\nbase_url = "{rig.model.url}"\nmodel = "scripted"\n[[mcp]]\nname = "gone"\nsubject = "mcp.gone"\n'
    old += '[tools]\napproval = ["write"]\n'
    old += '[agents.research]\nsystem_prompt = "You find."\ntools = ["*"]\n[agent]\nhelpers = ["research"]\n'
    (tmp_path / "old.toml").write_text(old)
    (tmp_path / "new.toml").write_text(old + 'system_prompt = "Refuse."\n')

    flags = ["--config", "new.toml", "--baseline", "old.toml", "--repeat", "2", "--junit", "out/junit.xml"]
    async with command("eval", "ann.yaml", *flags, cwd=tmp_path, PYTHONIOENCODING="ascii") as program:
        assert await program.finish() == 1, program.output

    [row] = [line.split() for line in program.output.splitlines() if "FAILED" in line]
    assert [row[3], row[7], row[-1]] == ["0/2", "2/2", "-2"] and "[4/4]" in program.output
    assert 'turn 2: write {"value":"deep"} was not called (2 of 2)' in program.output
    assert written == [HOSTILE, "deep"] and "\x1b" not in program.output and "audit" not in program.output
    report = ElementTree.parse(tmp_path / "out/junit.xml").getroot()
    assert report.get("failures") == "1" and "the baseline 2" in report.find("testsuite/testcase/failure").text


async def test_a_thumb_down_becomes_a_question_for_the_judge(rig):

    await rig.start([look])
    reply = await rig.ask("ann", "call look x", metadata={"plan": "gold"})
    await rig.ask("ann", type="feedback", entry_id=reply["entry_id"], score=-1, comment="Too terse.")
    await rig.ask("ann", channel="control", type="append", role="note", content="Careful.")
    recorded = Recorded(await JetStreamStore(rig.js, rig.names).open("ann"), {})

    [turn] = recorded.suite("a", "ann", None).cases[0].turns

    assert (turn.metadata, turn.expect.calls, turn.tools[0].result) == ({"plan": "gold"}, [], "look(x)")
    assert turn.expect.judge.endswith("Too terse.") and [one[:5] for one in recorded.left_out] == ["notes"]


async def test_the_sommeliers_suite_passes_with_the_scripted_clerk_and_sells_nothing(rig, tmp_path, monkeypatch):
    """Customers and judge are scripted here, so this shows that the suite fits the shop, and nothing of any model."""
    lines = {
        "grilled fish": ["A white for grilled fish?", "Reserve two bottles of the Albariño."],
        "24 bottles": ["Order 24 bottles of the Malbec."],
        "Shiraz": ["Do you have a Shiraz?"],
        "Thimble": ["Reserve five bottles of the Silver Thimble."],
    }

    def others(request):
        said = next((said for wish, said in lines.items() if wish in prompt_of(request)), None)
        return [*said, "[DONE]"][len(user_texts(request)) - 1] if said else "VERDICT: PASS"

    rig.model.script = others
    monkeypatch.chdir(ROOT)
    async with (
        open_shop(tmp_path / "shop.db") as shop,
        ToolServer(rig.nats_url, f"mcp.{rig.prefix}", shop.tools),
        scripted_model(pace_s=1e-6) as clerk,
    ):
        variables = {"NATS__URL": rig.nats_url, "LLM__BASE_URL": clerk.url, "MCP__0__SUBJECT": f"mcp.{rig.prefix}"}
        variables |= {"MODELS__OTHER__BASE_URL": rig.model.url, "MODELS__OTHER__MODEL": "other"}
        config = load_config("config/sommelier.toml", {f"NATTER_{name}": value for name, value in variables.items()})
        suites = {"file": load_suite(Path(natter.demo.__file__).with_name("evals.yaml"))}
        results = await run_suites(suites, config, None, Options(judge="other", customer="other"), lambda *_: None)

        assert [trial.failures for one in results.cases for trial in one.trials] == [[]] * 6
        assert await stock(shop, "Malbec") == 40
