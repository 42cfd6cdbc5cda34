"""Reads secrets from files, and keeps them out of a section's `repr`."""

from pathlib import Path

from msgspec import Struct, structs

from natter.agent.errors import ConfigError

HIDDEN = "[secret]"


def read_secret(file: str, key: str) -> str:
    """`key` is the setting that names the file. The name is not quoted, as it may be the secret put there in error."""
    try:
        secret = Path(file).expanduser().read_text("utf-8-sig", "replace").strip()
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
