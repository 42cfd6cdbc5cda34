from tests.cli.test_chat import piped
from tests.mcp.test_client import DONE, server  # noqa: F401
from tests.mcp.test_waiting import FORM, asks, link

EXTRAS = {"type": "array", "items": {"anyOf": [{"const": "c", "title": "Cake"}, {"const": "w", "title": "Wine"}]}}
FIELDS = FORM["properties"] | {"extras": EXTRAS, "dog": {"type": "boolean", "title": "A dog?\x1b[2J"}}


async def test_a_form_is_filled_in_line_by_line_and_a_link_shows_its_host(rig, server):  # noqa: F811
    form = {
        "method": "elicitation/create",
        "params": {"message": "Who?", "requestedSchema": FORM | {"properties": FIELDS}},
    }
    server.on_call = lambda params: DONE if "requestState" in params else asks("s", who=form, pay=link())
    await rig.start(mcp=[{"name": "shop", "subject": server.subject}])

    first, edited = ["", "none", "4", "", "wine, 1", "y", "e"], ["", "2", "", "", "y"]
    status, output = await piped(rig, "call buy x", *first, *edited, "/decline")

    for shown in ("shop asks: Who?", "this is required", "1) Cake, 2) Wine", "at 'pay.example'", "tool said done"):
        assert shown in output, output
    assert status == 0 and "\x1b" not in output
    assert server.received("tools/call")[1]["params"]["inputResponses"] == {
        "who": {"action": "accept", "content": {"guests": 4, "seat": "out", "extras": ["w", "c"], "dog": True}},
        "pay": {"action": "decline"},
    }
