"""Runs files of cases, each case as often as is asked, against one configuration or two."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from natter.agent.errors import ConfigError
from natter.agent.messages import Usage
from natter.agent.model import DEFAULT_MODEL
from natter.agent.tool import FINAL_ANSWER
from natter.evals.cases import Case, Suite
from natter.evals.roles import Roles
from natter.evals.target import Target, open_target, tools_named_in
from natter.evals.trial import Outcome, Trial
from natter.runtime.config import Config


@dataclass(frozen=True)
class Options:
    """`judge` and `customer` name models of the configuration under test, and serve the baseline too."""

    repeat: int = 1
    min_pass_rate: float = 1.0
    parallel: int = 4
    timeout_s: float = 300
    judge: str = DEFAULT_MODEL
    customer: str = DEFAULT_MODEL


class CaseResult(Struct):
    """Only `trials` decide whether it has `passed`. `baseline` has those of the configuration that is compared."""

    file: str
    name: str
    passed: bool = False
    trials: list[Outcome] = []
    baseline: list[Outcome] = []


class Results(Struct):
    cases: list[CaseResult] = []
    roles_usage: Usage = Usage()
    """What the judge and the customers have spent."""


def passes(trials: Sequence[Outcome]) -> int:
    return sum(not trial.failures for trial in trials)


async def run_suites(
    suites: Mapping[str, Suite],
    config: Config,
    baseline: Config | None,
    options: Options,
    on_trial: Callable[[CaseResult, Outcome], None],
) -> Results:
    """Raises `NatterError` if it cannot begin, before any model is called."""
    results, slots = Results(), asyncio.Semaphore(options.parallel)

    async def play(target: Target, suite: Suite, case: Case, result: CaseResult, outcomes: list[Outcome]) -> None:
        async with slots:
            outcomes.append(outcome := await Trial(target, suite, case, roles).run(options.timeout_s))
        on_trial(result, outcome)

    async with contextlib.AsyncExitStack() as stack:
        opened: dict[str, list[Target]] = {}
        targets: dict[str, list[Target]] = {}
        for file, suite in suites.items():
            # Files that say the same of tools share the targets, and so their connections.
            if (key := repr((suite.live, suite.definitions))) not in opened:
                configs = (config, baseline) if baseline else (config,)
                opened[key] = [await stack.enter_async_context(open_target(one, suite)) for one in configs]
            targets[file] = opened[key]
            if unknown := tools_named_in(suite).difference([FINAL_ANSWER], *(one.tool_names for one in opened[key])):
                raise ConfigError(f"{file}: not_calls: the configuration has no tool {min(unknown)!r}")
        roles = _roles(next(iter(targets.values()))[0], options)
        async with asyncio.TaskGroup() as group:
            for file, suite in suites.items():
                for case in suite.cases:
                    results.cases.append(result := CaseResult(file, case.name))
                    for _ in range(options.repeat):
                        for target, outcomes in zip(targets[file], (result.trials, result.baseline), strict=False):
                            group.create_task(play(target, suite, case, result, outcomes))
    for result in results.cases:
        result.passed = passes(result.trials) / len(result.trials) >= options.min_pass_rate
    results.roles_usage = roles.usage
    return results


def _roles(target: Target, options: Options) -> Roles:
    models = target.setup.models
    for option, name in (("--judge", options.judge), ("--customer", options.customer)):
        if name not in models:
            raise ConfigError(f"{option}: there is no model {name!r}; choose among: {', '.join(models)}")
    return Roles(models[options.judge], models[options.customer])
