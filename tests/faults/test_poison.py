import asyncio
import contextlib
import re

from tests.cli.program import natter
from tests.rig import echo, text_of, until

SETTINGS = {"agent": {"max_attempts": 3}, "nats": {"partitions": 1}}


async def test_input_that_keeps_killing_its_replica_is_given_up_and_its_neighbour_is_not(rig, fleet):
    running = set()

    async def die_of_poison(request):
        """Each waits a while for the other, so that they share the crash whenever they are allowed to."""
        running.add(text := text_of(request["messages"][-1]))
        try:
            with contextlib.suppress(AssertionError):
                await until(lambda: len(running) == 2, 1)
            if text == "poison":
                fleet.processes[-1].kill()
            elif len(running) == 2:
                await asyncio.Event().wait()
            return echo(request)
        finally:
            running.discard(text)

    rig.model.script = die_of_poison
    (replica,) = await fleet.start(1, **SETTINGS)
    innocent, poison = rig.send("bob", "hello"), rig.send("ann", "poison", id="m1")
    for _ in range(3):
        await replica.exit_status()
        await rig.forget(replica.name)
        replica = fleet.spawn(**SETTINGS)
    error = (await rig.reply(poison, 60))["error"]
    assert error == {"code": "internal", "message": rig.dead[0]["reason"]}
    assert "given up: 3 replicas" in error["message"]
    assert text_of(await rig.reply(innocent)) == "heard hello"
    assert [letter["sender_id"] for letter in rig.dead] == ["ann"]

    rig.model.script = echo
    assert await rig.answer("ann", "next") == "heard next"
    async with natter("dead", "replay", "1", "--nats", rig.nats_url, "--prefix", rig.prefix) as program:
        assert await program.finish() == 0
    assert text_of(await rig.reply(re.search(r"m1-replay-\w+", program.output)[0])) == "heard next|poison"
