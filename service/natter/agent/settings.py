"""The base of every section of the configuration, and its secrets. Each section lies beside the code that reads it."""

import ipaddress
import os
import re
import ssl
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, structs

from natter.agent.errors import ConfigError
from natter.agent.text import decode_text

S = TypeVar("S", bound="Section")

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]
Name = Annotated[str, Meta(min_length=1)]
Subject = Annotated[str, Meta(pattern=r"\A[^\s.*>]+(\.[^\s.*>]+)*\Z")]
_FIELD = re.compile(r"Object (?:(contains unknown)|missing required) field `(.*)`")
_CA_FILE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
HIDDEN = "[secret]"


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Check a rule across keys in `__post_init__`, raising a `ValueError` that names them."""


def to_section(tables: Mapping[str, Any], kind: type[S]) -> S:
    """Raises a `ConfigError` that names the key."""
    try:
        return msgspec.convert(tables, kind)
    except msgspec.ValidationError:
        raise ConfigError(_explain(tables, kind, "")) from None


def _explain(value: Any, kind: Any, key: str) -> str:
    """Goes down to the value at fault, since msgspec names neither a table's key nor the valid choices."""
    for child_key, child, child_kind in _children(value, kind, key):
        if _problem(child, child_kind):
            return _explain(child, child_kind, child_key)
    problem = _problem(value, kind)
    if get_origin(kind) is Literal:
        return f"{key}: must be one of {', '.join(get_args(kind))}"
    if about := _FIELD.fullmatch(problem):
        return f"{key}.{about[2]}: {'unknown key' if about[1] else 'this key is required'}".lstrip(".")
    if about := re.fullmatch(r"`(\w+)` (.*)", problem):
        return f"{key}.{about[1]}: {about[2]}"
    return f"{key}: {problem}"


def _children(value: Any, kind: Any, key: str) -> list[tuple[str, Any, Any]]:
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, Struct):
        fields = [field for field in msgspec.structs.fields(kind) if field.name in value]
        return [(f"{key}.{field.name}".lstrip("."), value[field.name], field.type) for field in fields]
    if isinstance(value, dict) and origin is dict:
        return [(f"{key}.{name}", item, arguments[1]) for name, item in value.items()]
    if isinstance(value, list) and origin in (list, tuple):
        return [(f"{key}[{index}]", item, arguments[0]) for index, item in enumerate(value)]
    if origin is Union and len(arguments) == 2 and arguments[1] is type(None):
        return [(key, value, arguments[0])]
    return []


def _problem(value: Any, kind: Any) -> str:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        return str(error)
    return ""


def split_address(address: str, key: str) -> tuple[str, int]:
    """The host and the port. `key` names the setting in the `ValueError`."""
    host, colon, port = address.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise ValueError(f"`{key}` must be host:port")
    return host.strip("[]"), int(port)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def trusted_certificates(default: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
    """From the CA file that the environment names, or else the HTTP library's `default`, which reads SSL_CERT_DIR."""
    variable = next(filter(os.environ.get, _CA_FILE_VARIABLES), None)
    try:
        return ssl.create_default_context(cafile=os.environ[variable]) if variable else default()
    except OSError as error:
        raise ConfigError(f"{variable or 'SSL_CERT_DIR'}: cannot load the certificates: {error.strerror}") from None


def read_secret(file: str, key: str) -> str:
    """`key` is the setting that names the file. The name is not quoted, as it may be the secret put there in error."""
    try:
        secret = re.sub(r"\r\n?", "\n", decode_text(Path(file).expanduser().read_bytes(), "replace")).strip()
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{key}: cannot read the file: {getattr(error, 'strerror', 'not a path')}") from None
    if not secret:
        raise ConfigError(f"{key}: the file is empty")
    return secret


def masked_repr(section: Struct, *secret_keys: str, **shown: object) -> str:
    """The `repr` with the values of `secret_keys` hidden, and those in `shown` replaced."""
    values = structs.asdict(section) | shown
    values |= {key: HIDDEN for key in secret_keys if values[key]}
    return f"{type(section).__name__}({', '.join(f'{key}={value!r}' for key, value in values.items())})"
