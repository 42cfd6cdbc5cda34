import json

from tests.cli.program import natter
from tests.rig import until


async def status(rig, *options):
    async with natter("status", "--nats", rig.nats_url, "--prefix", rig.prefix, *options) as program:
        return await program.finish(), program.output


async def test_status_shows_who_serves_what_and_what_waits(rig):
    rig.model.script = lambda _: until(lambda: False, 100)
    service = await rig.start(nats={"partitions": 1})
    rig.send("ann", "slow")
    rig.publish("chat", b"from nobody")
    await rig.ask("bob", channel="control", type="schedule", content="later", cron="0 0 1 1 *")
    await until(lambda: rig.model.requests and rig.dead and service.ownership.owned == 4)
    code, output = await status(rig)
    rows, name = [line.split() for line in output.splitlines()], service.setup.replica
    assert code == 0
    assert [name, "serving", "4"] in rows
    assert ["0", name, "0", "1", "0", "s"] in rows
    assert "Dead letters: 1." in output and "Sessions awaiting approval: 0. Timers: 1.\n" in output

    await rig.crash(service, forget=True)
    await rig.js.publish(rig.names.chat("bob"), b"hello")
    await rig.js.publish(rig.names.index("timer", 0, 0, 1000, "bob", "default"), b"")
    code, output = await status(rig, "--json")
    found = json.loads(output)
    assert (code, found["replicas"], found["inbox_messages"]) == (1, [], 2)
    assert [(one["owner"], one["waiting"]) for one in found["partitions"]] == [(None, 2), *[(None, 0)] * 3]
    assert found["partitions"][0]["oldest_s"] > 0
    assert (found["index"]["timers"], found["index"]["timers_overdue"]) == (1, 1)


async def test_status_names_a_prefix_that_has_never_been_served(rig):
    assert await status(rig) == (1, f"natter: natter has not run on this NATS with the prefix '{rig.prefix}'\n")
