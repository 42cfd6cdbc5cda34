"""`natter serve`."""

from natter.cli.common import ConfigFile


def serve(config: ConfigFile = None) -> None:
    """Run one replica."""
    from natter.runtime import process
    from natter.runtime.config import load_config

    process.serve(load_config(config))
