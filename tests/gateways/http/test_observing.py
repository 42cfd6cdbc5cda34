import aiohttp

from tests.gateways.http.door import free_port
from tests.rig import until
from tests.runtime.observability.test_tracing import ON, PARENT, TRACE, W3C, attributes, collector  # noqa: F401

MESSAGES = "/v1/threads/private/messages"


async def test_metrics_have_an_address_of_their_own_and_nothing_that_a_user_chose(rig, door):
    address = f"127.0.0.1:{free_port()}"
    await rig.start()
    await door.start(metrics_listen=address)
    await door.request("POST", MESSAGES, "private", {"content": "hi"})
    await door.request("GET", "/private")
    await door.request("PURGE", MESSAGES)

    async with aiohttp.request("GET", f"http://{address}/metrics") as response:
        text = await response.text()

    assert 'natter_gateway_requests_total{method="POST",route="/v1/threads/{thread}/messages",status="200"} 1' in text
    assert "natter_gateway_ready 1" in text and "private" not in text and "PURGE" not in text
    assert (await door.request("GET", "/metrics")).status == 404


async def test_a_run_is_the_child_of_its_requests_span_or_else_of_the_callers(collector, rig, door):  # noqa: F811
    await rig.start(tracing=ON)
    await door.start()
    await door.request("POST", MESSAGES, body={"content": "hi", "id": "untraced"}, headers=W3C)
    await door.start(tracing=ON)
    await door.request("POST", MESSAGES, body={"content": "hi", "id": "through"}, headers=W3C)

    [request] = await until(lambda: collector.named("POST"))
    assert (request.name, request.trace_id.hex()) == ("POST /v1/threads/{thread}/messages", TRACE)
    assert attributes(request)["http.response.status_code"] == 200 and "private" not in str(request)
    assert request.parent_span_id.hex() == (await collector.run("untraced")).parent_span_id.hex() == PARENT
    assert (await collector.run("through")).parent_span_id == request.span_id
    await door.stop()
