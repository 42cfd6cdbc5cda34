import json

import pytest

from natter.agent.errors import ConfigError
from natter.mcp.servers import OAuth, Server, read_servers

EDITED = """// as VS Code keeps it
{"servers": {
  "My Files": {"command": "npx", "args": ["-y", "${workspaceFolder}", 8],
               "env": {"A": "${env:KEY}", "B": true}, "envFile": ".env"},
  "crm": {"type": "streamable-http", "url": "${BASE:-https://crm.example}/mcp", "headers": {"X-Key": "${KEY}"},},
  "old": {"type": "SSE", "serverUrl": "https://old.example/sse", "oauth": {"scopes": ["read"]}, "autoApprove": []},
  "off": {"command": "x", "disabled": true},
  "asks": {"command": "x", "env": {"K": "${input:key}"}}, "unset": {"url": "${NOT_SET_ANYWHERE}"},
  "odd": {"type": "ws", "url": "ws://a"}, "empty": {}, "My.Files": {"command": "x"},
}}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editors_file_is_read_as_it_is_saved(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("KEY", "k")
    (tmp_path / ".env").write_text("C='from file'\n")
    (tmp_path / ".vscode").mkdir()
    (path := tmp_path / ".vscode" / "mcp.json").write_text(EDITED, encoding)

    servers, problems = read_servers(path)

    env = {"A": "k", "B": "true", "C": "from file"}
    assert servers == {
        "My-Files": Server(command=["npx", "-y", str(tmp_path), "8"], env=env, cwd=tmp_path),
        "crm": Server(url="https://crm.example/mcp", transport="http", headers={"X-Key": "k"}),
        "old": Server(url="https://old.example/sse", transport="sse", oauth=OAuth(scopes=["read"])),
    }
    causes = {"asks": "only the editor", "unset": "not set", "odd": "'ws'", "empty": "either", "My.Files": "its own"}
    assert problems.keys() == causes.keys() and all(causes[name] in problems[name] for name in causes)


NPX = {"command": "npx", "args": ["-y", "a b"], "env": {"K": "k"}}


@pytest.mark.parametrize(
    "document",
    [
        {"mcpServers": {"a": NPX | {"transportType": "stdio", "cwd": None, "description": "costs ${price}"}}},
        {"mcpServers": {"a": {"command": "npx -y 'a b'", "env": {"K": "$KEY"}}}},
        {"mcpServers": {"a": {"transport": NPX | {"type": "stdio"}}}},
        {"context_servers": {"a": {"command": {"path": "npx", "args": NPX["args"], "env": NPX["env"]}}}},
        {"mcp": {"a": {"type": "local", "command": ["npx", "-y", "a b"], "environment": {"K": "{env:KEY}"}}}},
        {"mcp": {"servers": {"a": NPX}}, "editor.tabSize": 2},
        {"a": NPX},
    ],
)
def test_each_editors_dialect_gives_the_same_server(tmp_path, monkeypatch, document):
    monkeypatch.setenv("KEY", "k")
    (path := tmp_path / "mcp.json").write_text(json.dumps(document))
    assert read_servers(path) == ({"a": Server(command=["npx", "-y", "a b"], env={"K": "k"}, cwd=tmp_path)}, {})


def test_spaces_in_a_path_own_variables_and_an_editors_login_are_kept(tmp_path):
    (program := tmp_path / "My Tools").touch(0o755)
    entries = {
        "a": {"command": str(program), "args": ["Authorization:${OWN_AUTH}"], "env": {"OWN_AUTH": "Bearer $x"}},
        "b": {"httpUrl": "https://b.example", "oauth": {"callbackPort": 81, "scope": "x y"}, "includeTools": ["t"]},
        "c": {"url": "https://c.example", "auth": {"CLIENT_ID": "c"}},
    }
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    servers, problems = read_servers(path)
    assert (servers["a"].command, servers["a"].env) == ([str(program), *entries["a"]["args"]], entries["a"]["env"])
    assert servers["b"].oauth == OAuth(redirect_uri="http://localhost:81/callback", scopes=["x", "y"])
    assert servers["b"].allows("t") and not servers["b"].allows("u") and "`issuer`" in problems["c"]


@pytest.mark.parametrize(("text", "cause"), [('{\n"mcpServers": {', "line 2"), (json.dumps([]), '"mcpServers"')])
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "mcp.json").write_text(text)
    with pytest.raises(ConfigError, match=f"mcp.json.*{cause}"):
        read_servers(path)
