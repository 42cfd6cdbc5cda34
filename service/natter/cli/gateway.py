"""`natter gateway`."""

import importlib

from natter.agent.errors import missing_extra
from natter.cli.common import ConfigFile


def require_gateway() -> None:
    try:
        importlib.import_module("natter.runtime.gateway")
    except ImportError as error:
        raise missing_extra(f"{error.name} is missing", "gateway") from None


def gateway(config: ConfigFile = None) -> None:
    """Run an HTTP gateway for web and mobile apps."""
    require_gateway()
    from natter.runtime import process
    from natter.runtime.config import load_gateway_config
    from natter.runtime.gateway import serve_gateway

    settings = load_gateway_config(config)
    process.run(serve_gateway(settings), settings.log)
