"""What `natter serve` logs when hooks, tools and the provider fail with errors that quote a message and a key."""

import json

from natter.testing import call, fail
from tests.cli.program import natter

TEXT, KEY = "my-diagnosis-is-private", "provider-key-0123456789"
CARELESS = """
import asyncio

def before_run(run, start):
    raise ValueError(f"cannot handle {start.messages}")

def on_event(event):
    if event.type == "message_end":
        raise KeyError(repr(event))

async def careless(value: str) -> str:
    "Fails twice."
    asyncio.create_task(_fail(value))
    raise RuntimeError(value)

async def _fail(value):
    try:
        int(value)
    except ValueError as error:
        raise ExceptionGroup(value, [error]) from error
"""


async def log_of_failures(rig, folder, **variables):
    (folder / "careless.py").write_text(CARELESS)
    variables |= {
        "PYTHONPATH": str(folder),
        "OPENAI_API_KEY": KEY,
        "NATTER_NATS__URL": rig.nats_url.replace("//", f"//natter:{KEY}@"),
        "NATTER_NATS__PREFIX": rig.prefix,
        "NATTER_LLM__BASE_URL": rig.model.url,
        "NATTER_LLM__MODEL": "scripted",
        "NATTER_LLM__ATTEMPTS": "2",
        "NATTER_LLM__RETRY_WAIT_S": "0.01",
        "NATTER_AGENT__HOOKS": "careless",
        "NATTER_TOOLS__PYTHON": "careless:careless",
        "NATTER_HTTP__LISTEN": "127.0.0.1:0",
    }
    quoting = f"{KEY} may not say {TEXT}"
    rig.model.script = [
        call("careless", {"value": TEXT}) + call(TEXT),
        TEXT,
        *[fail(500, quoting)] * 2,
        fail(400, quoting),
    ]
    async with natter("serve", **variables) as program:
        await program.shows("serving")
        outcomes = [await rig.ask("ann", TEXT, metadata={"note": TEXT}) for _ in range(3)]
        outcomes.append(await rig.ask("ann", TEXT, mode=TEXT))
        rig.publish("chat", TEXT.encode())
        await program.shows("dead_letter")
    codes = [reply.get("error", {}).get("code") for reply in outcomes]
    assert codes == [None, "llm_unavailable", "llm_rejected", "invalid_message"]
    assert KEY not in str([rig.replies, rig.events, rig.dead])
    return program.output


async def test_no_message_text_or_key_is_logged_by_default(rig, tmp_path):
    log = await log_of_failures(rig, tmp_path)
    assert TEXT not in log and KEY not in log
    lines = [json.loads(line) for line in log.splitlines()]
    assert {line["event_type"] for line in lines} >= {"hook_failed", "tool_raised", "llm_retry", "library_log"}
    hook = next(line for line in lines if line.get("hook") == "before_run")
    assert hook["error"] == "ValueError"
    assert 'careless.py", line 5, in before_run' in hook["exception"]


async def test_level_debug_logs_what_exceptions_say(rig, tmp_path):
    log = await log_of_failures(rig, tmp_path, NATTER_LOG__LEVEL="debug")
    assert TEXT in log and KEY not in log
