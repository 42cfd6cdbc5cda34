import re

import pytest

from natter.testing import fail
from tests.gateways.http.door import free_port
from tests.gateways.http.shop import HELPER, LOCATE, PNG, Shop, data_url
from tests.rig import until

ALLOW = "chat.addToolApprovalResponse({id: lastPart().approval.id, approved, reason: 'too dear'})"


@pytest.fixture
async def shop(rig, door, js):
    shop = Shop(rig)
    shop.replica = await shop.start()
    await door.start()
    await js("openChat()", url=door.url, token=door.token("ann"))
    return shop


async def send(js, text):
    return await js("chat.sendMessage({text}).then(() => chat.error?.message ?? shown())", text=text)


async def assert_same_as_stored(js):
    summary = ".then((all) => [all.map((one) => one.id), shown(all)])"
    assert await js(f"stored(){summary}") == await js(f"Promise.resolve(chat.messages){summary}")


async def test_the_react_chat_of_the_docs(rig, door, js, pytestconfig):
    await rig.start()
    await door.start(development=True)
    source = re.search(r"```(\w+)\n(.*?)```", (pytestconfig.rootpath / "docs/frontends.md").read_text(), re.S)
    assert source[1] == "jsx" and len(source[2].splitlines()) < 15

    await js("render(source)", source=source[2].replace("http://127.0.0.1:8080", door.url), url=door.url, token="ann")
    await js("until(() => page.querySelector('input'))")
    await js("page.querySelector('input').value = 'hello'; page.querySelector('form').requestSubmit()")

    await js("until(() => page.body.textContent.includes('heard hello'))")
    assert await js("[...page.querySelectorAll('p')].map((one) => one.textContent)") == ["hello", "heard hello"]


@pytest.mark.parametrize("version", [6, 7])
async def test_text_reasoning_tools_and_approvals(shop, js, version):
    await js("openChat({version, onToolCall() { throw new Error('not ours') }})", version=version)

    assert await send(js, "think") == [["think"], ["Let me see.", "Thought so."]]
    assert (await send(js, "do look"))[-1] == ["tool-look output-available", 'tool said {"found":"x"}']
    assert await js("chat.lastMessage.parts[1].output") == {"found": "x"}

    assert (await send(js, "do pay pay look"))[-1] == ["tool-pay approval-requested"]
    await js(ALLOW, approved=True)
    await js("until(() => chat.status === 'ready' && shown().at(-1).length === 2)")
    await js(ALLOW, approved=False)
    *_, answer = await js("showing(text)", text='tool said {"found":"x"}')

    assert answer[:3] == ["tool-pay output-available", "tool-pay output-denied", "tool-look output-available"]
    assert shop.paid == ["x"] and "too dear" in str(shop.rig.model.requests[-1])
    await assert_same_as_stored(js)


async def test_frontend_tools_run_once_each(shop, js):
    await js(
        """openChat({body: {clientTools}, onToolCall({toolCall: {toolCallId, toolName}}) {
            chat.addToolOutput(ran.push(toolName) === 1
                ? {toolCallId, state: 'output-error', errorText: 'no signal'} : {toolCallId, output: {city: 'Rome'}})
        }})""",
        clientTools=[LOCATE],
        ran=[],
    )

    await send(js, "do look locate locate")

    *_, answer = await js("showing(text)", text='tool said {"city":"Rome"}')
    assert answer[:3] == ["tool-look output-available", "tool-locate output-error", "tool-locate output-available"]
    assert await js("ran") == ["locate"] * 2
    await assert_same_as_stored(js)


async def test_an_approval_is_given_after_a_reload(shop, js):
    await send(js, "do pay")

    await js("stored().then((messages) => openChat({messages})).then(() => chat.resumeStream())")
    assert await js("shown()") == [["do pay"], ["tool-pay approval-requested"]]
    await js(ALLOW, approved=True)

    assert await js("showing('tool said paid')") == [["do pay"], ["tool-pay output-available", "tool said paid"]]


async def test_an_approval_is_given_while_an_earlier_call_waits_for_a_backend(shop, door, js):
    assert (await send(js, "do ticket pay"))[-1] == ["tool-ticket input-available", "tool-pay approval-requested"]
    await js(ALLOW, approved=True)
    await until(lambda: shop.paid)

    call_id = (await shop.rig.event("tool_call_waiting"))["call_id"]
    await door.gateway.client.sender("ann", operator=True).thread("t/1").resolve(call_id, "shipped")

    *_, answer = await js("showing('tool said paid')")
    assert answer == ["tool-ticket output-available", "tool-pay output-available", "tool said paid"]


async def test_a_helpers_call_is_approved_too(shop, js):
    await shop.rig.stop(shop.replica)
    await shop.start(**HELPER)

    asked = (await send(js, "delegate do pay pay"))[-1]
    assert asked == ["tool-ask_clerk input-available", "tool-pay approval-requested"]
    await assert_same_as_stored(js)
    await js(ALLOW, approved=False)
    await js("until(() => chat.status === 'ready' && shown().at(-1).length === 3)")
    await js(ALLOW, approved=True)

    *_, answer = await js("showing('tool said tool said paid')")
    assert answer[:3] == ["tool-ask_clerk output-available", "tool-pay output-denied", "tool-pay output-available"]
    assert shop.paid == ["x"]


async def test_a_helpers_call_is_approved_after_a_reload_and_after_its_run(shop, js):
    await shop.rig.stop(shop.replica)
    await shop.start(**HELPER)
    await send(js, "delegate do pay pay")
    await shop.rig.ask("ann", "meanwhile", thread_id="t/1")

    await js("stored().then((messages) => openChat({messages}))")
    await js(ALLOW, approved=True)
    await js("until(() => chat.status === 'ready' && lastPart().state === 'approval-requested')")
    await js(ALLOW, approved=True)

    await js("until(() => chat.status === 'ready' && lastPart().text?.includes('tool said paid'))")
    assert shop.paid == ["x", "x"]


async def test_regenerate_and_edit_replace_what_followed(shop, js):
    await send(js, "one")
    for _ in range(2):
        assert await js("chat.regenerate().then(() => shown())") == [["one"], ["heard one"]]
    await send(js, "two")
    assert (await js("chat.regenerate().then(() => shown())"))[2:] == [["two"], ["heard one|two"]]
    await assert_same_as_stored(js)

    edit = "chat.sendMessage({text: 'uno', messageId: chat.messages[0].id}).then(() => shown())"
    assert await js(edit) == [["uno"], ["heard uno"]]
    assert len(shop.rig.model.requests) == 6
    await assert_same_as_stored(js)


async def test_an_error_is_shown_and_can_be_retried(shop, js):
    script, shop.rig.model.script = shop.rig.model.script, lambda _: fail(400)
    assert "llm_rejected" in await send(js, "one")

    shop.rig.model.script = script
    assert await js("chat.regenerate().then(() => shown())") == [["one"], ["heard one"]]


async def test_files_reach_the_model_whatever_their_size(shop, js):
    urls = [data_url(PNG), data_url(PNG + bytes(1_500_000))]
    files = [{"type": "file", "mediaType": "image/png", "url": url} for url in urls]

    await js("chat.sendMessage({text: 'see', files})", files=files)

    assert (await send(js, "again"))[-1] == ["heard see|again"]
    parts = shop.rig.model.requests[-1]["messages"][-3]["content"]
    assert [part["image_url"]["url"] for part in parts[:2]] == urls
    assert (await js("stored().then(shown)"))[0][1:] == ["[image]", "see"]


@pytest.mark.parametrize("version", [6, 7])
async def test_killing_a_replica_takes_back_the_partial_text(rig, door, js, version):
    shop = Shop(rig)
    replica = await shop.spawn(door)
    await js("openChat({version})", version=version, url=door.url, token=door.token("ann"))
    await js("chat.sendMessage({text: 'stall'}), until(() => lastPart()?.text?.startsWith('Wrong'))")

    replica.kill()
    await shop.start()

    *_, answer = await js("showing('heard stall')")
    if version == 7:
        assert answer == ["heard stall"]
    else:
        assert await js("chat.lastMessage.parts[1].providerMetadata") == {"natter": {"discarded": True}}


async def test_the_answer_resumes_after_a_gateway_is_killed(shop, door, js):
    port = free_port()
    process = await door.spawn(port)
    await js("openChat()", url=door.url)
    await js("chat.sendMessage({text: 'do look slow'}), until(() => lastPart()?.type === 'tool-slow')")

    process.kill()
    await js("until(() => chat.status === 'error')")
    process.wait()
    await door.start(listen=f"127.0.0.1:{port}")
    await js("chat.resumeStream(), until(() => chat.status === 'streaming')")
    shop.gate.set()

    whole = [["do look slow"], ["tool-look output-available", "tool-slow output-available", "tool said at last"]]
    assert await js("showing('tool said at last')") == whole
    assert await js("chat.resumeStream().then(() => shown())") == whole


async def test_stop_leaves_the_run_going(shop, js):
    await js("chat.sendMessage({text: 'do slow'}), until(() => lastPart()?.type === 'tool-slow').then(chat.stop)")

    shop.gate.set()

    assert (await until(lambda: shop.rig.replies))[0]["status"] == "ok"
    assert (await js("stored().then(shown)"))[-1] == ["tool-slow output-available", "tool said at last"]
