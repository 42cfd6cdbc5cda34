import base64

import pytest

from natter.testing import fail
from tests.gateways.http.door import free_port
from tests.gateways.http.shop import HELPER, LOCATE, PNG, Shop

RESUME = "run(null, {resume: agent.pendingInterrupts.map(({id}) => ({interruptId: id, ...answer}))})"
LOOKED = [["assistant", ["look"]], ["tool", '{"found":"x"}']]


@pytest.fixture
async def shop(rig, door, js):
    shop = Shop(rig)
    shop.replica = await shop.start()
    await door.start()
    await js("openAgent()", url=door.url, token=door.token("ann"))
    return shop


async def test_runs_stream_text_reasoning_and_calls(shop, js):
    assert await js("run('think')") == [["user", "think"], ["reasoning", "Let me see."], ["assistant", "Thought so."]]

    said = await js("run('do look')")

    assert said[4:] == [*LOOKED, ["assistant", 'tool said {"found":"x"}']]
    assert await js("[...new Set(events.map((event) => event.type))]") == [
        "RUN_STARTED",
        *(f"TOOL_CALL_{step}" for step in ("START", "ARGS", "END", "RESULT")),
        *(f"TEXT_MESSAGE_{step}" for step in ("START", "CONTENT", "END")),
        "MESSAGES_SNAPSHOT",
        "RUN_FINISHED",
    ]
    assert await js("openAgent(), run()") == said


async def test_a_snapshot_puts_another_tabs_messages_in_their_place(shop, js):
    await js("run('one')")
    await shop.rig.ask("ann", "two", thread_id="t1")

    said = await js("run('three')")

    assert [text for _, text in said] == ["one", "heard one", "two", "heard one|two", "three", "heard one|two|three"]


@pytest.mark.parametrize(
    ("answer", "paid"),
    [
        ({"status": "resolved", "payload": {"approved": True}}, ["x"]),
        ({"status": "resolved", "payload": {"approved": False}}, []),
        ({"status": "cancelled"}, []),
    ],
)
async def test_an_approval_is_an_interrupt_that_a_new_run_resumes(shop, js, answer, paid):
    assert await js("run('do pay look')") == [["user", "do pay look"], ["assistant", ["pay"]]]
    (interrupt,) = await js("agent.pendingInterrupts")
    assert await js("openAgent(), run().then(() => agent.pendingInterrupts)") == [interrupt]

    said = await js(RESUME, answer=answer)

    assert [role for role, _ in said] == ["user", "assistant", "tool", "tool", "assistant"]
    assert (shop.paid, said[2][1] == "paid", await js("agent.pendingInterrupts")) == (paid, bool(paid), [])


async def test_a_helpers_approval_is_an_interrupt_too(shop, js):
    await shop.rig.stop(shop.replica)
    await shop.start(**HELPER)

    await js("run('delegate do pay pay')")
    interrupts = await js("agent.pendingInterrupts")
    assert interrupts[0]["metadata"]["tool_name"] == "pay" and "toolCallId" not in interrupts[0]
    assert await js("openAgent(), run().then(() => agent.pendingInterrupts)") == interrupts

    await js(RESUME, answer={"status": "cancelled"})
    said = await js(RESUME, answer={"status": "resolved", "payload": True})

    assert (said[-1], shop.paid) == (["assistant", "tool said tool said paid"], ["x"])


async def test_a_helpers_approval_outlasts_its_run(shop, js):
    await shop.rig.stop(shop.replica)
    await shop.start(**HELPER)
    await js("run('delegate do pay pay')")
    await shop.rig.ask("ann", "meanwhile", thread_id="t1")

    await js("openAgent(), run()")
    await js(RESUME, answer={"status": "resolved", "payload": True})
    said = await js(RESUME)

    assert "tool said paid" in said[-1][1] and shop.paid == ["x", "x"]


async def test_a_frontend_tool_is_answered_by_the_next_run(shop, js):
    await js("run('do locate', {tools})", tools=[LOCATE])
    (call_id,) = await js("events.at(-1).outcome.pendingToolCallIds")

    await js("agent.addMessage({id: 'r1', role: 'tool', toolCallId, content: 'Rome'})", toolCallId=call_id)

    said = await js("run(null, {tools})")
    assert said[1:] == [["assistant", ["locate"]], ["tool", "Rome"], ["assistant", "tool said Rome"]]


async def test_an_image_goes_there_and_back(shop, js):
    source = {"type": "data", "mimeType": "image/png", "value": base64.b64encode(PNG).decode()}
    content = [{"type": "text", "text": "see"}, {"type": "image", "source": source}]

    assert await js("run(content)", content=content) == [["user", content], ["assistant", "heard see"]]


async def test_an_error_ends_the_run_and_regenerate_tries_again(shop, js):
    script, shop.rig.model.script = shop.rig.model.script, lambda _: fail(400)
    assert await js("run('one').then(() => events.at(-1).code)") == "llm_rejected"

    shop.rig.model.script = script
    assert await js("run(null, {forwardedProps: {regenerate: true}})") == [["user", "one"], ["assistant", "heard one"]]


async def test_killing_a_replica_takes_back_the_partial_text(rig, door, js):
    shop = Shop(rig)
    replica = await shop.spawn(door)
    await js("openAgent()", url=door.url, token=door.token("ann"))
    await js("running = run('stall'), until(() => agent.messages[1]?.content)")

    replica.kill()
    await shop.start()

    assert await js("running") == [["user", "stall"], ["assistant", "heard stall"]]
    assert await js("events.find((event) => event.type === 'MESSAGES_SNAPSHOT').messages.length") == 1


async def test_a_new_run_picks_up_after_a_gateway_is_killed(shop, door, js):
    port = free_port()
    process = await door.spawn(port)
    await js("openAgent(), running = run('do slow').catch(() => {}), until(() => agent.messages[1])", url=door.url)

    process.kill()
    await js("running.then(() => { warnings.length = 0 })")
    process.wait()
    await door.start(listen=f"127.0.0.1:{port}")
    await js("running = run(), until(() => events.length)")
    shop.gate.set()

    said = await js("running")
    assert said[1:] == [["assistant", ["slow"]], ["tool", "at last"], ["assistant", "tool said at last"]]
    assert len(shop.rig.model.requests) == 2
