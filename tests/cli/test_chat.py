import re
import signal

from natter import Deferred, tool
from natter.testing import call, fail, say
from tests.agents import Gate
from tests.cli.program import HOSTILE, natter
from tests.client.test_client import waiting_inputs
from tests.rig import until, user_texts


def chat(rig, *arguments, **options):
    return natter("chat", "--sender", "ann", "--nats", rig.nats_url, "--prefix", rig.prefix, *arguments, **options)


async def piped(rig, *lines):
    async with chat(rig) as program:
        program.type("".join(f"{line}\n" for line in lines))
        return await program.finish(), program.output


@tool
def buy(value: str) -> str:
    return f"bought {value}"


async def test_piped_lines_are_answered_in_turn_and_questions_take_the_next_line(rig):
    server = await rig.serve_tools(buy)
    await rig.start(tools={"approval": ["buy"]})
    lines = ["hello", "", "call buy a", "y", "call buy b", "no", "call buy c", "wait!", "call buy d"]
    status, output = await piped(rig, *lines)
    assert output.startswith(
        "you> hello\nagent> heard hello\n"
        'you> call buy a\n  allow buy {"value": "a"}? [y/N]\nyou> y\n  tool: buy {"value": "a"}\n'
        "agent> tool said bought a\n"
    )
    assert output.count("agent> heard hello|call buy a|call buy b|call buy c|wait!\n") == 1
    assert "nobody is there to say yes" in output and output.count("tool: ") == 1
    assert (status, [made.arguments for made in server.calls]) == (0, [{"value": "a"}])


async def test_slash_commands_reach_the_service_and_an_error_sets_the_exit_status(rig, tmp_path):
    (tmp_path / "a label.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    rig.model.script = [fail(503), "second try", "a label", "no template"]
    await rig.start(llm={"attempts": 1})
    status, output = await piped(
        rig,
        *["hello", "/continue", f'/image "{tmp_path}/a label.png" what is it?', "/thinking low", "/model other"],
        *["/history", "/stats", "/delete", "/reset", "/unknown word", "/quit", "never sent"],
    )
    for expected in (
        r"error: .*\(llm_unavailable\)\nyou> /continue\nagent> second try\n",
        r"thinking_level: low",
        r"error: `model`: 'other' is not among",
        r"\w+ user: what is it\?\n +\w+ assistant: a label\n",
        r"user_messages: 2",
        r"usage: /delete yes",
    ):
        assert re.search(expected, output), output
    assert rig.model.requests[2]["messages"][-1]["content"][1]["type"] == "image_url"
    assert (status, user_texts(rig.model.requests[-1])) == (1, ["/unknown word"])


async def test_clear_takes_back_a_waiting_message_for_good(rig):
    gate = Gate()
    settings = {"python_tools": [gate.tool], "agent": {"chat_commands": ["clear"]}}
    replica = await rig.start(**settings)
    running = rig.send("ann", "call write x")
    await until(lambda: gate.started)
    waiting = rig.send("ann", "never mind", mode="follow_up")

    _, output = await piped(rig, "/clear all", "/clear steer", "/clear")
    await rig.crash(replica, forget=True)
    await rig.start(**settings)

    assert re.search(r"usage: /clear.*cleared: 0.*cleared: 1", output, re.S), output
    assert (await rig.reply(running))["status"] == "ok"
    assert await rig.answer("ann", "next") == "heard call write x|next"
    assert len({one["id"] for one in rig.replies if waiting in one["in_reply_to"]}) == 1


async def test_history_shows_the_latest_messages_however_many_pages_back_they_are(rig):
    rig.model.script = lambda _: "noted"
    await rig.start(limits={"messages_per_minute": 1000})
    for number in range(16):
        await rig.answer("ann", f"wish {number}")
    for _ in range(90):
        await rig.ask("ann", type="name", name="Dinner")

    _, output = await piped(rig, "/history")

    assert re.findall(r"user: wish (\d+)\n +\w+ assistant: noted", output) == [str(n) for n in range(1, 16)]


async def test_sigint_stops_the_answer_and_control_sequences_stay_out_of_the_transcript(rig):
    rig.model.script = [say("on and " * 5000, pace_s=0.02), HOSTILE]
    await rig.start()
    async with chat(rig) as program:
        program.type("talk\n")
        await program.shows("on and")
        program.process.send_signal(signal.SIGINT)
        await program.shows("stopped")
        program.type("next\n")
        assert await program.finish() == 0
    assert "[red]a[/red] <b>b</b>" in program.output
    assert not re.search("[\x1b\x07\x9b\u202e]", program.output)


async def test_in_a_terminal_markdown_is_styled_and_one_can_approve_steer_and_stop(rig):
    endless = say("on and " * 5000, pace_s=0.02)
    rig.model.script = [call("buy", {"value": HOSTILE}), f"**bold** {HOSTILE}", endless]
    await rig.start(python_tools=[buy], tools={"approval": ["buy"]})
    async with chat(rig, terminal=True) as program:
        await program.shows(">")
        program.type("one\r")
        await program.shows("[y/N]")
        program.type("y\r")
        await until(lambda: len(rig.replies) == 2)
        program.type("two\r")
        await program.shows("on and")
        program.type("three\r")
        await until(lambda: waiting_inputs(rig, 2))
        program.type("\x03")
        await program.shows("stopped")
        program.type("\x04")
        assert await program.finish() == 0
    assert re.search(r"\x1b\[0;1mbold\x1b\[0m \[red\]a\[/red\] <b>b</b>", program.output)
    assert not re.search("\x1b]|[\x07\x9b\u202e]", program.output)
    await until(lambda: [reply["status"] for reply in rig.replies].count("aborted") == 2)


async def test_a_key_pressed_while_an_answer_is_printed_is_not_lost(rig):
    more_than_a_terminal_buffers = f"{'x' * 70} " * 2000
    rig.model.script = [f"{'first ' * 100}CUE {more_than_a_terminal_buffers}"]
    await rig.start()
    async with chat(rig, terminal=True) as program:
        await program.shows(">")
        program.type_on("CUE", "\x04")
        program.type("talk\r")
        assert await program.finish() == 0


async def test_a_wrong_option_is_one_line_and_status_2():
    async with natter("chat", "--nats", "http://127.0.0.1:1") as program:
        assert await program.finish() == 2
    assert re.fullmatch(r"natter: .*url.*\n", program.output)


async def test_a_run_that_was_left_at_a_question_is_taken_up(rig):
    server = await rig.serve_tools(buy)
    rig.model.script = [call("buy", {"value": "a"}) + call("buy", {"value": "b"}), "one bought"]
    await rig.start(tools={"approval": ["buy"]})
    async with chat(rig) as program:
        program.type("two, please\n")
        await program.shows("[y/N]")
        program.process.kill()

    status, output = await piped(rig, "y", "n")

    assert output.endswith(
        '  allow buy {"value": "a"}? [y/N]\nyou> y\n  tool: buy {"value": "a"}\n'
        '  allow buy {"value": "b"}? [y/N]\nyou> n\n'
        "  buy failed: The call was not approved, and was not run: the user declined\nagent> one bought\n"
    )
    assert (status, len(server.calls), user_texts(rig.model.requests[-1])) == (0, 1, ["two, please"])


async def test_threads_are_kept_apart_listed_and_deleted(rig):
    await rig.start()
    lines = ["red", "/thread food", "cheese", "/thread", f"/thread {'x' * 300}", "/threads", "/delete thread"]
    async with chat(rig, "--thread", "wine") as program:
        program.type("".join(f"{line}\n" for line in [*lines, "bread", "/thread wine", "white"]))
        await program.finish()
    assert re.findall("agent> heard (.*)", program.output) == ["red", "cheese", "bread", "red|white"]
    assert re.search(r"you are in food\n.*\n +error: thread_id.*\n.*\n +\* food: .*\n +- wine: ", program.output)


async def test_calls_that_wait_and_replies_that_nobody_asked_for_are_shown(rig):
    @tool
    def ticket(value: str) -> Deferred:
        return Deferred(f"Ticket {value} is open.")

    rig.model.script = [call("ticket", {"value": "7"}), "not yet", call("buy", {"value": "a"}), "all done"]
    await rig.start(python_tools=[ticket, buy], tools={"approval": ["buy"]})
    assert (await piped(rig, "help"))[1].endswith("  ticket is waiting for its result: Ticket 7 is open.\n")
    call_id = (await rig.event("tool_call_waiting"))["call_id"]
    async with chat(rig) as program:
        await program.shows("ticket is waiting")
        program.type("any news?\n")
        await program.shows("  ticket is still waiting\nagent> not yet\n")
        await rig.ask("ann", channel="control", type="append", role="assistant", content="A person here.")
        await program.shows("agent> A person here.\n")
        await rig.ask("ann", channel="control", type="resolve", call_id=call_id, content="shipped")
        await program.shows("[y/N]")
        program.type("y\n")
        await program.shows("agent> all done\n")
        assert await program.finish() == 0
    assert re.findall("agent> (.*)", program.output) == ["not yet", "A person here.", "all done"]


async def test_an_operators_decision_is_not_put_to_the_sender_but_a_call_for_them_is(rig):
    rig.model.script = [call("buy", {"value": "a"}), call("locate", {}), "in Turin"]
    await rig.start(python_tools=[buy], tools={"operator_approval": ["buy"]}, agent={"client_tools": True})
    rig.send("ann", "buy it", client_tools=[{"name": "locate"}])
    question = await rig.event("tool_approval_requested")
    async with chat(rig) as program:
        await program.shows('buy {"value": "a"} is waiting for an operator')
        await rig.ask("ann", channel="control", type="approve", call_id=question["call_id"], approved=True)
        await program.shows(" TEXT\n")
        program.type(re.search(r"/resolve \S+", program.output)[0] + " Turin\n")
        assert await program.finish() == 0
    assert program.output.endswith("agent> in Turin\n") and "[y/N]" not in program.output
