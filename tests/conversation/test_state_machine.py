"""Any order of input, approvals, tool failures and restarts, through the service on a real nats-server."""

import asyncio
import collections
import uuid

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from natter import ToolContext, ToolError, tool
from natter.testing import call
from tests.rig import Rig, text_of, until

TOOLS = st.lists(st.sampled_from(["read", "write", "buy"]), max_size=3)


def call_the_tools_named(request):
    last = request["messages"][-1]
    calls = [call(name) for name in text_of(last).split()[1:]] if last["role"] == "user" else []
    return sum(calls[1:], calls[0]) if calls else "done"


class Chat(RuleBasedStateMachine):
    def __init__(self, nats_url, seen):
        super().__init__()
        self.runner, self.rig, self.seen = asyncio.Runner(), Rig(nats_url, "t" + uuid.uuid4().hex[:10]), seen
        self.sent, self.running, self.effects = [], [], []
        self.rig.model.script = call_the_tools_named
        self.runner.run(self.rig.__aenter__())
        self.runner.run(self.start())

    async def start(self):
        tools = [self.tool("read", read_only=True), self.tool("write", parallel=True), self.tool("buy")]
        self.service = await self.rig.start(
            tools, tools={"approval": ["buy"]}, nats={"partitions": 1}, agent={"max_steering": 2, "max_attempts": 99}
        )

    def tool(self, name, **options):
        async def run(context: ToolContext):
            if name != "read":
                self.effects.append((name, context.call_id))
            self.running.append(outcome := asyncio.get_running_loop().create_future())
            return await outcome

        return tool(run, name=name, **options)

    def let_it_work(self, seconds):
        self.runner.run(asyncio.sleep(seconds))

    def pending_approvals(self):
        return self.runner.run(self.rig.api("state", "ann"))["pending_approvals"]

    @rule(
        tools=TOOLS,
        mode=st.sampled_from(["steer", "steer", "follow_up", "interrupt", "reject"]),
        pause=st.sampled_from([0.03, 0, 0.002]),
    )
    def send(self, tools, mode, pause):
        self.sent.append(self.rig.send("ann", " ".join(["use", *tools]), mode=mode))
        self.let_it_work(pause)

    @rule(name=st.sampled_from(["buy", "write"]))
    def start_a_call(self, name):
        self.send([name], "follow_up", 0.03)

    @rule(command=st.sampled_from(["abort", "reset", "continue"]), pause=st.sampled_from([0, 0.01]))
    def command(self, command, pause):
        self.sent.append(self.rig.send("ann", type=command))
        self.let_it_work(pause)

    @rule(approved=st.booleans())
    def approve(self, approved):
        for request in self.pending_approvals():
            self.sent.append(self.rig.send("ann", type="approve", call_id=request["call_id"], approved=approved))
        self.let_it_work(0.01)

    @rule(fails=st.booleans())
    def finish_a_tool(self, fails):
        self.running = [outcome for outcome in self.running if not outcome.done()]
        if self.running and fails:
            self.running.pop().set_exception(ToolError("failed"))
        elif self.running:
            self.running.pop().set_result("ok")
        self.let_it_work(0.01)

    @rule()
    def restart(self):
        self.runner.run(self.rig.crash(self.service, forget=True))
        self.runner.run(self.start())
        self.let_it_work(0.03)

    @invariant()
    def no_request_has_a_call_without_its_result(self):
        assert not self.rig.model.refusals

    @invariant()
    def no_side_effect_happens_twice(self):
        assert len(set(self.effects)) == len(self.effects)

    @invariant()
    def no_input_has_two_replies(self):
        assert all(len(reply_ids) == 1 for reply_ids in self.replies_by_input().values())

    def replies_by_input(self):
        found = collections.defaultdict(set)
        for reply in self.rig.replies:
            for input_id in reply["in_reply_to"]:
                found[input_id].add(reply["id"])
        return found

    def run_to_the_end(self):
        for _ in range(1000):
            if self.replies_by_input().keys() == set(self.sent):
                return
            self.finish_a_tool(fails=False)
            self.approve(approved=True)
        raise AssertionError(f"no reply to {set(self.sent) - self.replies_by_input().keys()}")

    def teardown(self):
        try:
            self.run_to_the_end()
            assert self.runner.run(self.rig.answer("ann", "next")) == "done"
            self.runner.run(until(self.rig.inbox_is_empty))
            self.no_request_has_a_call_without_its_result()
            self.no_side_effect_happens_twice()
            self.no_input_has_two_replies()
            self.seen.update(reply["status"] for reply in self.rig.replies)
            self.seen.update(name for name, _ in self.effects)
            self.seen.update("resumed" for event in self.rig.events if event.get("resumed"))
        finally:
            self.runner.run(self.rig.__aexit__())
            self.runner.close()


def test_every_input_gets_one_reply_and_the_history_stays_valid(nats_url):
    seen = set()
    budget = settings(max_examples=25, stateful_step_count=20, suppress_health_check=list(HealthCheck))

    run_state_machine_as_test(lambda: Chat(nats_url, seen), settings=budget)

    assert seen >= {"ok", "aborted", "error", "write", "buy", "resumed"}
