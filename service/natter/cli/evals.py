"""`natter eval`, and `natter sessions case`."""

import fnmatch
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from natter.agent.errors import ConfigError
from natter.agent.model import DEFAULT_MODEL
from natter.cli.common import (
    BaseUrl,
    ConfigFile,
    ModelName,
    NatsUrl,
    Prefix,
    command_config,
    json_line,
    model_overrides,
    one_line,
    progress_bar,
    run_until_signalled,
)
from natter.cli.sessions import Folder, SessionId, Thread, run_on_store

if TYPE_CHECKING:
    from natter.evals.cases import Suite
    from natter.session.store import Store


def evaluate(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE|FOLDER", help="Files of cases.")],
    config: ConfigFile = None,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help="A configuration to compare with.")] = None,
    case: Annotated[str, typer.Option(metavar="PATTERN", help="Only cases whose names contain this.")] = "",
    repeat: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How often to play each case.")] = 1,
    min_pass_rate: Annotated[float, typer.Option(min=0, max=1, metavar="0..1", help="For each case.")] = 1.0,
    judge: Annotated[str, typer.Option(metavar="NAME", help="One of [models], to judge.")] = DEFAULT_MODEL,
    customer: Annotated[str, typer.Option(metavar="NAME", help="One of [models], to play customers.")] = DEFAULT_MODEL,
    parallel: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Conversations at a time.")] = 4,
    timeout: Annotated[float, typer.Option(min=0.001, metavar="SECONDS", help="For each conversation.")] = 300,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML there.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Each case with its conversations, as a line.")] = False,
    base_url: BaseUrl = None,
    model: ModelName = None,
    nats: NatsUrl = None,
) -> None:
    """Play conversations against a configuration, and check them. Exits 1 if a case fails."""
    from natter.cli.eval_report import junit_xml, summary
    from natter.evals.runner import CaseResult, Options, Results, run_suites
    from natter.evals.trial import Outcome

    suites = _load(paths, case)
    tested = command_config(config, nats, overrides=model_overrides(base_url, model))
    compared = command_config(baseline, nats) if baseline else None
    _drop_audit_lines()
    options = Options(repeat, min_pass_rate, parallel, timeout, judge, customer)
    _write(junit, b"")  # a path that does not work should not cost a run, nor an old report pass for a new one
    done, total = 0, sum(len(suite.cases) for suite in suites.values()) * repeat * (2 if compared else 1)
    with progress_bar("Conversations") as progress:

        def on_trial(result: CaseResult, outcome: Outcome) -> None:
            nonlocal done
            progress(done := done + 1, total)
            word = "fail" if outcome.failures else "pass"
            which = " (baseline)" if any(one is outcome for one in result.baseline) else ""
            print(one_line(f"[{done}/{total}] {word} {result.name}{which}"), file=sys.stderr, flush=True)

        progress(0, total)
        results = run_until_signalled(run_suites(suites, tested, compared, options, on_trial))
    if not isinstance(results, Results):
        raise typer.Exit(128 + results)
    _write(junit, junit_xml(results))
    report = "\n".join(map(json_line, results.cases) if as_json else summary(results))
    sys.stdout.buffer.write(f"{report}\n".encode("utf-8" if as_json else sys.stdout.encoding, "backslashreplace"))
    if not all(one.passed for one in results.cases):
        raise typer.Exit(1)


def _drop_audit_lines() -> None:
    """A case's approvals are no operator's, and their lines would bury the progress."""
    import structlog
    from structlog.typing import EventDict

    def drop(_logger: object, _level: str, line: EventDict) -> EventDict:
        if line["event"] == "audit":
            raise structlog.DropEvent
        return line

    structlog.configure(processors=[drop, *structlog.get_config()["processors"]])


def _load(paths: list[Path], pattern: str) -> dict[str, "Suite"]:
    from msgspec.structs import replace

    from natter.evals.cases import find_files, load_suite

    suites = {}
    for file in find_files(paths):
        suite = load_suite(file)
        if cases := [one for one in suite.cases if fnmatch.fnmatchcase(one.name.lower(), f"*{pattern.lower()}*")]:
            suites[str(file)] = replace(suite, cases=cases)
    if not suites:
        raise ConfigError(f"--case: no case has {pattern!r} in its name")
    return suites


def _write(path: Path | None, data: bytes) -> None:
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    except OSError as error:
        raise ConfigError(f"--junit: cannot write {path}: {error.strerror}") from None


def case(
    session_id: SessionId,
    thread: Thread = None,
    name: Annotated[str | None, typer.Option(metavar="TEXT", help="By default the sender and the thread.")] = None,
    definitions: Annotated[bool, typer.Option("--definitions", help="So that it runs without MCP servers.")] = False,
    folder: Folder = None,
    config: ConfigFile = None,
    nats: NatsUrl = None,
    prefix: Prefix = None,
) -> None:
    """Print the current branch as a case for `natter eval`."""
    from natter.evals.cases import dump_suite
    from natter.evals.recording import Recorded
    from natter.runtime.store import JetStreamStore

    async def work(store: "Store") -> None:
        tree, reports = await store.open(session_id), None if folder else cast("JetStreamStore", store).reports
        recorded = Recorded(tree, await reports.helpers(session_id, thread or "default") if reports else {})
        prompts = None
        if definitions:
            prompts = [one for version in recorded.versions if reports and (one := await reports.prompt(version))]
            if not prompts:
                raise ConfigError("--definitions: the tools of this conversation are not stored")
        suite = recorded.suite((name or "").strip() or f"{session_id} {thread or 'default'}", session_id, prompts)
        sys.stdout.buffer.write(dump_suite(suite).encode())
        for what in sorted(recorded.left_out):
            print(f"natter: the case leaves out {what}", file=sys.stderr)

    run_on_store(work, folder, command_config(config, nats, prefix), thread)
