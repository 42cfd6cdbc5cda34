"""An agent for the SDKs' tests: tools, and a model that can be held in the middle of its answer."""

import asyncio
import base64

from natter import Deferred, tool
from natter.testing import call, say
from tests.rig import echo, text_of, until

PNG = b"\x89PNG\r\n\x1a\n"
LOCATE = {"name": "locate", "description": "Where the user is.", "parameters": {"type": "object"}}
SETTINGS = {"agent": {"client_tools": True, "show_reasoning": True}, "tools": {"approval": ["pay"]}}
HELPER = {"agent": {"helpers": ["clerk"]}, "agents": {"clerk": {"description": "Pays.", "tools": ["pay"]}}}


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


class Shop:
    """`do A B` calls those tools. `stall` gives a word and no more, the first time. The rest is `echo`."""

    def __init__(self, rig):
        self.rig, self.paid, self.has_stalled, self.gate = rig, [], False, asyncio.Event()
        rig.model.script = self._answer

    async def start(self, **sections):
        @tool(read_only=True)
        async def look(value: str) -> dict:
            """Looks."""
            return {"found": value}

        @tool
        async def pay(value: str) -> str:
            """Pays."""
            self.paid.append(value)
            return "paid"

        @tool(read_only=True)
        async def slow(value: str) -> str:
            """Waits for the gate."""
            await self.gate.wait()
            return "at last"

        @tool
        async def ticket(value: str) -> Deferred:
            """Answers later."""
            return Deferred("Open.")

        merged = {name: SETTINGS.get(name, {}) | sections.get(name, {}) for name in SETTINGS | sections}
        return await self.rig.start([look, pay, slow, ticket], **merged)

    async def spawn(self, door):
        """Starts the gateway, and returns a replica that is a process. It has no tools."""
        replica = door.run("serve", self.rig.sections())
        await door.start()

        async def is_serving():
            return (await door.request("GET", "/v1/threads/t1")).status == 200

        await until(is_serving, 60)
        return replica

    def _answer(self, request):
        match text_of(request["messages"][-1]).split():
            case ["do", first, *more]:
                return sum((call(name, {"value": "x"}) for name in more), call(first, {"value": "x"}))
            case ["delegate", *task]:
                return call("ask_clerk", {"task": " ".join(task)})
            case ["think"]:
                return say("Thought so.", reasoning="Let me see.")
            case ["stall"] if not self.has_stalled:
                self.has_stalled = True
                return say("Wrong " * 2000, pace_s=0.05)
        return echo(request)
