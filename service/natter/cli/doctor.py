"""`natter doctor`."""

from typing import TYPE_CHECKING, Annotated

import typer

from natter.agent.errors import ConfigError
from natter.cli.common import ConfigFile, NatsUrl, Prefix, command_config, one_line, run_until_signalled

if TYPE_CHECKING:
    from natter.runtime.config import Config
    from natter.runtime.doctor import Finding


def doctor(
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="For each check.")] = 20,
) -> None:
    """Check the configuration, NATS, the models and the tool servers."""
    from natter.runtime.doctor import CONFIGURATION, FIX_THE_KEY, Finding, check_configuration

    try:
        loaded = command_config(config, nats, prefix)
    except ConfigError as error:
        _show(Finding(CONFIGURATION, str(error), FIX_THE_KEY))
        raise typer.Exit(2) from None
    is_valid = False not in [_show(finding) for finding in check_configuration(loaded)]
    is_well = run_until_signalled(_check(loaded, timeout, with_tools=is_valid)) is True
    raise typer.Exit(2 if not is_valid else 0 if is_well else 1)


async def _check(config: "Config", timeout_s: float, *, with_tools: bool) -> bool:
    from natter.runtime.doctor import check_surroundings

    findings = check_surroundings(config, timeout_s, with_tools=with_tools)
    return False not in [_show(finding) async for finding in findings]


def _show(finding: "Finding") -> bool:
    """False for a failure."""
    verdict = "FAIL" if finding.advice else "skip" if finding.skipped else "ok"
    print(one_line(f"{verdict:4}  {finding.about}: {finding.detail}"), flush=True)
    if finding.advice:
        print(one_line(f"      -> {finding.advice}"), flush=True)
    return not finding.advice
