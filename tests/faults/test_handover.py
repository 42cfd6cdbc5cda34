"""Replicas come and go on purpose."""

from tests.faults.audit import audit
from tests.faults.fleet import sender_in
from tests.rig import text_of, until


async def test_a_rolling_restart_lets_running_tools_finish_and_holds_up_nobody_else(rig, fleet, shop):
    await rig.serve_tools(*shop.tools)
    (old,) = await fleet.start(1, agent={"drain_timeout_s": 100})
    buyers = [sender_in(partition, "buyer") for partition in range(16)]
    sent = {one: [rig.send(one, f"call buy {one}"), rig.send(one, "next", mode="follow_up")] for one in buyers}
    await until(lambda: len(shop.bought) == 16)

    first = await fleet.spawn().ready()
    await fleet.spread_over([old, first])
    second = await fleet.spawn().ready()
    old.terminate()
    await fleet.spread_over([first, second])
    assert await old.status_of("/readyz") == 503
    for partition in range(16):
        assert await rig.answer(sender_in(partition, "neighbour"), "hello") == "heard hello"
    assert not any(reply["sender_id"] in buyers for reply in rig.replies)

    shop.open.set()
    assert await old.exit_status() == 0
    for buyer, ids in sent.items():
        assert text_of(await rig.reply(ids[0])) == f"tool said bought {buyer}"
    await until(rig.inbox_is_empty)
    assert not any((await audit(rig.js, rig.names, sent, shop.bought)).values())


async def test_a_tool_that_outlasts_the_drain_time_is_not_run_again(rig, fleet, shop):
    await rig.serve_tools(*shop.tools)
    (old,) = await fleet.start(1, agent={"drain_timeout_s": 0.2})
    input_id = rig.send("ann", "call buy wine")
    await until(lambda: shop.bought)
    old.terminate()
    assert await old.exit_status() == 0
    await rig.start()
    assert "outcome unknown" in text_of(await rig.reply(input_id))
    assert shop.bought == ["wine"]


async def test_a_run_is_not_given_up_however_often_it_is_handed_over(rig, shop):
    await rig.serve_tools(*shop.tools)
    settings = {"agent": {"drain_timeout_s": 0, "max_attempts": 3}, "nats": {"partitions": 1}}
    service = await rig.start(**settings)
    input_id = rig.send("ann", "call look wine")
    for attempt in range(1, 6):
        await until(lambda: len(shop.looked) == attempt)  # noqa: B023
        await rig.stop(service)
        service = await rig.start(**settings)
    shop.open.set()
    assert text_of(await rig.reply(input_id)) == "tool said saw wine"
