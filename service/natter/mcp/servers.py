"""How to reach an ordinary MCP server, and the `mcpServers` file in which editors keep that for several."""

import io
import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from natter.agent.errors import ConfigError
from natter.agent.text import decode_text

_PLACEHOLDER = re.compile(r"(?:\$?\{env:|\$\{)([^}]+?)(?::-([^}]*))?\}")
_BARE_VARIABLE = re.compile(r"^(Bearer )?\$([A-Z_][A-Z0-9_]*)$")
_EDITORS_FOLDERS = (".vscode", ".cursor", ".gemini", ".roo", ".zed")
_OTHER_SPELLINGS = {
    **dict.fromkeys(["serverUrl", "httpUrl"], "url"),
    **dict.fromkeys(["transport", "transportType"], "type"),
    "environment": "env",
    "excludeTools": "disabledTools",
}
_TYPES = {"stdio": None, "local": None, "remote": None, "http": "http", "streamablehttp": "http", "sse": "sse"}


class OAuth(Struct, frozen=True, kw_only=True, rename="camel"):
    """Without any of these, the bridge registers itself with the login server that the MCP server names."""

    client_credentials: bool = False
    issuer: str | None = None
    client_id: str | None = None
    client_secret: str | None = None
    client_key: str | None = None
    """A PEM file."""
    client_metadata_url: str | None = None
    redirect_uri: str | None = None
    scopes: list[str] | None = None

    def __post_init__(self) -> None:
        if self.client_id and not self.issuer:
            raise ConfigError("a client ID needs an `issuer`: the URL of the login server that it is registered with")
        if (self.client_secret or self.client_key or self.client_credentials) and not self.client_id:
            raise ConfigError("client credentials need a client ID")
        if self.client_credentials and bool(self.client_secret) == bool(self.client_key):
            raise ConfigError("client credentials need either a client secret or a client key")


class Server(Struct, frozen=True, kw_only=True):
    """Has a `command` or a `url`. Without a `transport`, a URL is tried as Streamable HTTP, then as HTTP+SSE."""

    command: list[str] = []
    env: dict[str, str] = {}
    cwd: Path | None = None
    url: str = ""
    transport: Literal["http", "sse"] | None = None
    headers: dict[str, str] = {}
    oauth: OAuth = OAuth()
    only_tools: list[str] | None = None
    disabled_tools: list[str] = []

    def allows(self, tool_name: str) -> bool:
        return tool_name not in self.disabled_tools and (self.only_tools is None or tool_name in self.only_tools)

    @property
    def label(self) -> str:
        """For the log: the rest of the URL or the command may hold a key."""
        return host_of(self.url) if self.url else self.command[0]


class _Entry(Struct, rename="camel"):
    type: str = "stdio"
    command: str | list[str] = []
    args: list[str | int | float] = []
    env: dict[str, str | int | float | bool | None] = {}
    env_file: str = ""
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    oauth: OAuth | bool = False
    include_tools: list[str] | None = None
    disabled_tools: list[str] = []


_KEYS = [field.encode_name for field in msgspec.structs.fields(_Entry)]


def host_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.hostname:
            return f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    except ValueError:
        pass
    raise ConfigError("the URL has no valid host and port")


def read_servers(path: Path) -> tuple[dict[str, Server], dict[str, str]]:
    """The servers by names that are fit for a subject, and for each one that cannot be used, why not."""
    servers: dict[str, Server] = {}
    problems: dict[str, str] = {}
    folder = path.absolute().parent
    workspace = folder.parent if folder.name in _EDITORS_FOLDERS else folder
    for given, entry in _entries(path).items():
        if isinstance(entry, dict) and (entry.get("disabled") is True or entry.get("enabled") is False):
            continue
        name = re.sub(r"[^\w-]+", "-", given, flags=re.ASCII).strip("-")
        try:
            if not name or name in servers:
                raise ConfigError("give it a name of its own in letters, digits and hyphens")
            servers[name] = _server(_entry(entry, workspace), workspace)
        except (ConfigError, ValueError, msgspec.ValidationError) as error:
            problems[given] = str(error)
    return servers, problems


def _entries(path: Path) -> dict[str, Any]:
    import json5  # editors allow comments and trailing commas

    try:
        document = json5.loads(decode_text(path.read_bytes()).rstrip() or "{}", allow_duplicate_keys=False)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {str(error).replace('<string>:', 'line ')}") from None
    match document:
        case {"mcpServers": dict(entries)} | {"servers": dict(entries)} | {"mcp": {"servers": dict(entries)}}:
            return entries
        case {"context_servers": dict(entries)} | {"mcp": dict(entries)}:
            return entries
        case dict(entries) if all(
            isinstance(one, dict) and one.keys() & {"command", "url"} for one in entries.values()
        ):
            return entries
    raise ConfigError(f'{path} has no object "mcpServers" or "servers"')


def _entry(given: Any, workspace: Path) -> _Entry:
    """Each editor has its own dialect. Keys that only an editor needs are passed over."""
    if not isinstance(given, dict):
        raise ConfigError('it must be an object with "command" or "url"')
    entry = {key: value for key, value in given.items() if value is not None}
    for key in ("command", "transport"):
        if isinstance(inner := entry.get(key), dict):
            entry |= {key: inner.get("path" if key == "command" else "type", "")} | inner
    entry = {_OTHER_SPELLINGS.get(key, key): value for key, value in entry.items()}
    if isinstance(auth := entry.get("auth"), dict) and "CLIENT_ID" in auth:
        entry["oauth"] = auth | {"clientId": auth["CLIENT_ID"], "clientSecret": auth.get("CLIENT_SECRET")}
    if isinstance(oauth := entry.get("oauth"), dict):
        port, scopes = oauth.get("callbackPort"), oauth.get("scopes", oauth.get("scope"))
        entry["oauth"] = {"redirectUri": f"http://localhost:{port}/callback" if port else None} | oauth
        entry["oauth"]["scopes"] = scopes.split() if isinstance(scopes, str) else scopes
    for key in ("env", "headers"):
        if isinstance(values := entry.get(key), dict):
            entry[key] = {name: _braced(value) for name, value in values.items()}
    folders = {"workspaceFolder": workspace, "workspaceFolderBasename": workspace.name, "userHome": Path.home()}
    known = {name: str(one) for name, one in folders.items()} | {"pathSeparator": os.sep, "/": os.sep, **os.environ}
    # The likes of mcp-remote fill the entry's own variables into their arguments, which keeps keys out of `ps`.
    own = {name: f"${{{name}}}" for name in entry["env"]} if isinstance(entry.get("env"), dict) else {}
    filled = {key: _filled(entry[key], own | known if key == "args" else known) for key in _KEYS if key in entry}
    return msgspec.convert(filled, _Entry)


def _braced(value: Any) -> Any:
    return _BARE_VARIABLE.sub(r"\1${\2}", value) if isinstance(value, str) else value


def _filled(value: Any, known: dict[str, str]) -> Any:
    def variable(found: re.Match[str]) -> str:
        if found[1].startswith("input:"):
            raise ConfigError(f"only the editor can ask for {found[0]}; write ${{NAME}} for a variable")
        if found[1] not in known and found[2] is None:
            raise ConfigError(f"the variable {found[1]} is not set")
        return known.get(found[1]) or found[2] or ""

    if isinstance(value, dict):
        return {key: _filled(item, known) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, known) for item in value]
    return _PLACEHOLDER.sub(variable, value) if isinstance(value, str) else value


def _server(entry: _Entry, workspace: Path) -> Server:
    kind, url = re.sub(r"[-_]", "", entry.type or "stdio").lower(), entry.url.strip()
    if kind not in _TYPES:
        raise ConfigError(f"the type {kind!r} is not stdio, http or sse")
    if bool(url) == bool(entry.command):
        raise ConfigError('it needs either "command" or "url"')
    server = Server(only_tools=entry.include_tools, disabled_tools=entry.disabled_tools)
    if url:
        headers = {name: value.strip() for name, value in entry.headers.items()}
        if not url.startswith(("http://", "https://")) or not host_of(url):
            raise ConfigError("the URL must start with http:// or https://")
        if not all(text.isascii() and text.isprintable() for pair in headers.items() for text in pair):
            raise ConfigError("headers must be printable ASCII")
        oauth = entry.oauth if isinstance(entry.oauth, OAuth) else OAuth()
        oauth = replace(oauth, client_key=oauth.client_key and str(workspace / Path(oauth.client_key).expanduser()))
        return replace(server, url=url, transport=_TYPES[kind], headers=headers, oauth=oauth)
    cwd = workspace / Path(entry.cwd).expanduser()
    program, *rest = _words(entry.command, cwd) if isinstance(entry.command, str) else entry.command
    given = (_env_file(workspace / entry.env_file) if entry.env_file else {}) | entry.env
    env = {name: one if isinstance(one, str) else str(one).lower() for name, one in given.items() if one is not None}
    command = [os.path.expanduser(program), *rest, *map(str, entry.args)]  # noqa: PTH111 (Path drops a leading ./)
    return replace(server, command=command, env=env, cwd=cwd)


def _words(command: str, cwd: Path) -> list[str]:
    """Some editors take a whole command line. A program's path may have spaces too."""
    is_program = shutil.which(cwd / Path(command).expanduser()) or shutil.which(command)
    return [command] if is_program else shlex.split(command) or [command]


def _env_file(path: Path) -> dict[str, Any]:
    import dotenv

    try:
        return dict(dotenv.dotenv_values(stream=io.StringIO(decode_text(path.read_bytes()))))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
