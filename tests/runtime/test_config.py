from pathlib import Path

import pytest

from natter import ConfigError
from natter.runtime.config import load_config

TEXT = """[nats]
url = ["nats://a:4222", "nats://b:4222"]

[agent]
system_prompt = '''Two
lines, café'''

[[mcp]]
name = "wine-cellar"
subject = "mcp.cellar"
"""


@pytest.fixture
def load(tmp_path):
    def load(text=TEXT, **environment):
        path = tmp_path / "natter.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, environment)

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(TEXT.replace("\n", "\r\n").encode(encoding)) == load()


def test_the_environment_overrides_any_key(load):
    config = load(
        NATTER_NATS__URL="nats://c:1,nats://d:2",
        NATTER_AGENT__SYSTEM_PROMPT="123",
        NATTER_AGENT__MAX_TURNS="7",
        NATTER_AGENT__SHOW_REASONING="True",
        NATTER_TOOLS__APPROVAL='["a", "c"]',
        NATTER_TOOLS__DENY="x*, y*",
        NATTER_BUDGET__RUN_COST="0.5",
        NATTER_LLM__PRICES__INPUT="3",
        NATTER_MODELS__FAST__MODEL="mini",
        NATTER_MCP__WINE_CELLAR__TIMEOUT_S="9",
        NATTER_MCP__1__NAME="shop",
        NATTER_MCP__1__SUBJECT="mcp.shop",
    )

    assert config.nats.urls == ["nats://c:1", "nats://d:2"]
    assert (config.agent.system_prompt, config.agent.max_turns, config.agent.show_reasoning) == ("123", 7, True)
    assert (config.tools.approval, config.tools.deny) == (("a", "c"), ("x*", "y*"))
    assert (config.budget.run_cost, config.llm.prices.input, config.models["fast"].model) == (0.5, 3, "mini")
    assert [(server.subject, server.timeout_s) for server in config.mcp] == [("mcp.cellar", 9), ("mcp.shop", 180)]


def test_the_variables_that_kubernetes_adds_are_not_keys(load):
    assert load(NATTER_PORT="tcp://10.0.0.1:9464", NATTER_SERVICE_HOST="10.0.0.1", NATTER="x") == load()


@pytest.mark.parametrize(
    ("text", "environment", "named"),
    [
        ("[agent]\nmax_turn = 3", {}, "agent.max_turn: unknown key"),
        ("[agnet]\nx = 1", {}, "agnet: unknown key"),
        ("[agent]\nmax_turns = 0", {}, "agent.max_turns: "),
        ('[agent]\nmax_turns = "many"', {}, "agent.max_turns: "),
        ('[agent]\ndefault_mode = "shout"', {}, "agent.default_mode: .*steer"),
        ('[nats]\nprefix = "a b"', {}, "nats.prefix: "),
        ('[nats]\nurl = "http://x"', {}, "nats.url: "),
        ('[http]\nlisten = "everywhere"', {}, "http.listen: "),
        ('[[mcp]]\nname = "x"', {}, r"mcp\[0\].subject: this key is required"),
        ('[mcp]\nname = "x"', {}, "mcp: "),
        ('[models.fast]\nmodle = "x"', {}, "models.fast.modle: unknown key"),
        ("[agent\n", {}, "natter.toml.*line 1"),
        ("# caf\xe9".encode("latin-1"), {}, "not UTF-8"),
        ('[llm]\r\nmodel =\xa0"m"'.encode(), {}, "the invisible character"),
        ("[llm]\n".encode("utf-16-le"), {}, "line 1 holds NUL characters; save the file as UTF-8"),
        ("# \u010a\n[llm]".encode("utf-16")[:-1], {}, "line 2 is not UTF-16"),
        ("", {"NATTER_AGENT__MAX_TURN": "3"}, "agent.max_turn: unknown key .*NATTER_AGENT__MAX_TURN"),
        ("", {"NATTER_TOOLS__APPROVAL": "buy delete_*"}, "tools.approval: takes one pattern an entry"),
        ("", {"NATTER_AGENT__MAX_TURNS": "many"}, "agent.max_turns: "),
    ],
)
def test_an_error_names_the_key(load, text, environment, named):
    with pytest.raises(ConfigError, match=named):
        load(text, **environment)


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"nowhere\.toml"):
        load_config("nowhere.toml", {})


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("config/*.toml")), ids=lambda path: path.name)
def test_the_examples_load(path):
    assert load_config(path, {}).llm.model


def test_a_variable_that_is_not_utf8_is_named():
    latin1 = b"caf\xe9".decode(errors="surrogateescape")

    with pytest.raises(ConfigError, match=r"agent\.system_prompt: the value is not UTF-8"):
        load_config(None, {"NATTER_AGENT__SYSTEM_PROMPT": latin1})
