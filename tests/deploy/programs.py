"""Runs what install.sh has installed."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import httpx
import psutil
import yaml

ROOT = Path(__file__).parents[2]
TOOLS = Path(os.environ.get("DEPLOY_TOOLS") or Path.home() / ".cache/natter/deploy")
CHART = ROOT / "deploy/helm/natter"
EXAMPLE = ["--values", ROOT / "deploy/helm/natter-values.yaml", "--set", "image.repository=example.test/natter"]

_PATH = os.pathsep.join([str(TOOLS / "conda/bin"), str(TOOLS / "prometheus/usr/bin"), os.environ["PATH"]])


class Failed(Exception):
    pass


def _environment(variables):
    """Without the variables of whoever runs the tests that natter, Compose or kubectl would act on."""
    theirs = ("NATTER_", "COMPOSE_", "KUBE", "HELM_", "OPENAI_", "ANTHROPIC_")
    return (
        {name: value for name, value in os.environ.items() if not name.startswith(theirs)} | variables | {"PATH": _PATH}
    )


def run(*command, stdin="", **variables):
    done = subprocess.run(command, input=stdin, env=_environment(variables), cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"{command[0]}: {done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


@contextlib.contextmanager
def running(*command, **variables):
    """Its output is the test's, so pytest shows it after a failure."""
    with subprocess.Popen(command, env=_environment(variables), stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            # What runs in the image is a child of bwrap, and can outlive it.
            children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            for one in (*children, process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()


async def answers(url):
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        with contextlib.suppress(httpx.TransportError):
            return (await http.get(url)).is_success


def render(**values):
    """The chart's objects by `Kind/name`, for the example's values and these."""
    given = json.dumps(values, ensure_ascii=False)
    text = run("helm", "template", "natter", CHART, "--namespace", "shop", *EXAMPLE, "--values", "-", stdin=given)
    return {f"{one['kind']}/{one['metadata']['name']}": one for one in yaml.safe_load_all(text) if one}


def pod_of(deployment):
    return deployment["spec"]["template"]["spec"]


def compose(*options, **variables):
    command = ["docker-compose", "--env-file", os.devnull, *options, "config", "--format", "json"]
    return json.loads(run(*command, **variables))["services"]
