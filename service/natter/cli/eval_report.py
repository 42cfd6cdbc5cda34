"""The results of `natter eval`, as text and as JUnit XML."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from natter.agent.messages import Usage
from natter.cli.common import json_line, one_line, printable, shortened, table
from natter.evals.runner import CaseResult, Results, passes
from natter.evals.trial import Outcome

_NOT_XML = re.compile("[\ufffe\uffff]")


def summary(results: Results) -> Iterator[str]:
    cases = results.cases
    for result in cases:
        if passes(result.trials) < len(result.trials):
            yield one_line(f"{result.name} ({result.file})")
            yield from (f"  {line}" for line in _details(result))
            yield ""
    is_compared = bool(cases[0].baseline)
    rows = [[one.name, "ok" if one.passed else "FAILED", *_figures(one.trials, one.baseline)] for one in cases]
    everything = [trial for one in cases for trial in one.trials], [trial for one in cases for trial in one.baseline]
    figures = ["PASSED", "TOKENS", "COST", "SECONDS"]
    heading = ["CASE", "RESULT", *figures, *(["BASELINE", *figures[1:], "CHANGE"] if is_compared else [])]
    yield table(heading, [*rows, ["all", "", *_figures(*everything)]])
    yield f"\n{sum(one.passed for one in cases)} of {len(cases)} cases passed. Figures are means for a conversation."
    if (usage := results.roles_usage).total_tokens:
        yield f"The judge and the customers used {usage.total_tokens:,} tokens in all, at a cost of {usage.cost:.4f}."


def _figures(trials: Sequence[Outcome], baseline: Sequence[Outcome] = ()) -> list[str]:
    count, usage = len(trials), sum((trial.usage for trial in trials), Usage())
    seconds = sum(trial.seconds for trial in trials) / count
    own = [
        f"{passes(trials)}/{count}",
        f"{usage.total_tokens / count:,.0f}",
        f"{usage.cost / count:.4f}",
        f"{seconds:.1f}",
    ]
    if not baseline:
        return own
    change = passes(trials) - passes(baseline)
    return [*own, *_figures(baseline), f"{change:+}" if change else ""]


def _details(result: CaseResult) -> Iterator[str]:
    """Each failure with how often it came, and the first conversation that failed."""
    failed = [trial for trial in result.trials if trial.failures]
    for failure, count in collections.Counter(failure for trial in failed for failure in trial.failures).items():
        yield one_line(f"- {failure}" + (f" ({count} of {len(result.trials)})" if len(result.trials) > 1 else ""))
    for exchange in failed[0].exchanges if failed else ():
        yield f"user:  {shortened(exchange.said, 500)}"
        for call in exchange.calls:
            yield f"call:  {shortened(f'{call.tool} {json_line(call.arguments)}', 300)} -> {shortened(call.result)}"
        yield f"agent: {shortened(exchange.error.code if exchange.error else exchange.answer, 1000)}"


def junit_xml(results: Results) -> bytes:
    """A suite for each file, and a test for each case. The baseline fails no test."""
    root = ElementTree.Element("testsuites", _counts(results.cases), name="natter eval")
    for file, group in itertools.groupby(results.cases, lambda result: result.file):
        cases = list(group)
        suite = ElementTree.SubElement(root, "testsuite", _counts(cases), name=_text(file))
        for result in cases:
            names = {"name": _text(result.name), "classname": _text(file), "time": _counts([result])["time"]}
            test = ElementTree.SubElement(suite, "testcase", names)
            rate = f"passed {passes(result.trials)} of {len(result.trials)}"
            rate += f"; the baseline {passes(result.baseline)}" if result.baseline else ""
            details = _text("\n".join([rate, *_details(result)]))
            if result.passed:
                ElementTree.SubElement(test, "system-out").text = details
            else:
                first = next(failure for trial in result.trials for failure in trial.failures)
                ElementTree.SubElement(test, "failure", message=_text(shortened(first))).text = details
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return xml


def _counts(cases: Sequence[CaseResult]) -> dict[str, str]:
    seconds = sum(trial.seconds for one in cases for trial in one.trials)
    failures = sum(not one.passed for one in cases)
    return {"tests": str(len(cases)), "failures": str(failures), "errors": "0", "time": f"{seconds:.3f}"}


def _text(text: str) -> str:
    return _NOT_XML.sub("\ufffd", printable(text))
