"""`natter gateway`."""

from natter.agent.errors import ConfigError
from natter.cli.common import ConfigFile


def gateway(config: ConfigFile = None) -> None:
    """Run an HTTP gateway for web and mobile apps."""
    from natter.runtime import process
    from natter.runtime.config import load_gateway_config

    try:
        from natter.runtime.gateway import serve_gateway
    except ImportError as error:
        raise ConfigError(
            f"{error.name} is missing; install natter with its extra `gateway`: pip install '.[gateway]'"
        ) from None
    settings = load_gateway_config(config)
    process.run(serve_gateway(settings), settings.log)
