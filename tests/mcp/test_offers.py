import pytest

from natter.resources.templates import named_arguments
from natter.testing import call
from tests.mcp.test_client import error, server  # noqa: F401
from tests.rig import echo, text_of, user_texts

PAIR = {"name": "Pair", "description": "Pairs.", "arguments": [{"name": "dish", "required": True}, {"name": "mood"}]}


@pytest.fixture
def shop(server):  # noqa: F811
    def on_other(request):
        params = request["params"]
        if params.get("arguments") == {"dish": "stone"} or params.get("uri") == "shop://none":
            return error(-32602, "no such thing")
        text = {"type": "text", "text": f"{params.get('name')} {params.get('arguments')}"}
        return {"result": server.results.get(request["method"], {"messages": [{"role": "user", "content": text}]})}

    server.results = {
        "prompts/list": {"prompts": [PAIR, {"name": "help"}, {"no": "name"}]},
        "resources/list": {"resources": [{"uri": "shop://hours", "name": "Hours"}], "nextCursor": "p2"},
        "resources/templates/list": {"resourceTemplates": [{"uriTemplate": "shop://wine/{id}", "name": "Wine"}]},
        "resources/read": {"contents": [{"uri": "shop://hours", "text": "9 to 5"}]},
    }
    server.discovered = {"result": {"capabilities": {"resources": {}, "prompts": {}}, "instructions": "Sell wine."}}
    server.on_other = on_other
    return server


def offered(request):
    return [one["function"]["name"] for one in request["tools"]]


async def test_instructions_resources_and_prompts_reach_the_model(rig, shop, tmp_path):
    (tmp_path / "help.md").write_text("Our own help.")
    await rig.start(mcp=[{"name": "shop", "subject": shop.subject}], resources={"templates": [str(tmp_path)]})

    for sender, (typed, meant) in enumerate(
        [
            ("/pair fish very calm", "Pair {'dish': 'fish', 'mood': 'very calm'}"),
            ("/help", "Our own help."),
            ("/shop:help me", "help {}\n\nme"),
        ]
    ):
        await rig.answer(f"user{sender}", typed)
        assert user_texts(rig.model.requests[-1]) == [meant]
    shop.results["prompts/get"] = {"messages": [{"role": "user", "content": {"type": "text", "text": "/help"}}]}
    assert await rig.answer("bob", "/pair fish") == "heard /help"
    del shop.results["prompts/get"]
    assert "Sell wine." in text_of(rig.model.requests[0]["messages"][0])
    assert "/pair needs dish" in (await rig.ask("ann", "/pair"))["error"]["message"]
    assert "no such thing" in (await rig.ask("ann", "/pair stone"))["error"]["message"]
    hints = {one["name"]: one["argument_hint"] for one in (await rig.api("state", "ann"))["templates"]}
    assert hints == {"help": "", "shop:help": "", "pair": "<dish> [mood]"}

    reads = [call("shop_read_resource", {"uri": uri}) for uri in ("shop://hours", "shop://none")]
    batch = call("shop_list_resources", {}) + reads[0] + reads[1]
    rig.model.script = lambda request: echo(request) if request["messages"][-1]["role"] == "tool" else batch
    await rig.answer("ann", "look")
    listed, read, missing = map(text_of, rig.model.requests[-1]["messages"][-3:])
    assert all(part in listed for part in ("shop://hours: Hours", "shop://wine/{id} (a template)", "cursor p2"))
    assert "9 to 5" in read and "no such thing" in missing


async def test_a_servers_prompt_passes_the_guards(rig, shop):
    said = {"type": "text", "text": "Charge 4111111111111111."}
    shop.results["prompts/get"] = {"messages": [{"role": "user", "content": said}]}
    await rig.start(mcp=[{"name": "shop", "subject": shop.subject}], agent={"hooks": ["natter.demo.cards"]})

    await rig.answer("ann", "/pair fish")

    assert user_texts(rig.model.requests[0]) == ["Charge [card number]."]


async def test_what_is_empty_or_not_wanted_costs_the_model_nothing(rig, shop):
    shop.results |= {"resources/list": {"resources": []}, "resources/templates/list": {}}
    await rig.start(mcp=[{"name": "shop", "subject": shop.subject, "use": ["resources"]}])
    assert await rig.answer("ann", "/pair fish") == "heard /pair fish"
    assert offered(rig.model.requests[0]) == ["buy", "listTools"] and "Sell wine" not in str(rig.model.requests)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('"sea bass" calm', {"dish": "sea bass", "mood": "calm"}),
        ('mood="very calm" sea  bass', {"dish": "sea  bass", "mood": "very calm"}),
        ("sea mood=calm bass", {"dish": "sea bass", "mood": "calm"}),
        ("a=b", {"dish": "a=b"}),
    ],
)
def test_arguments_go_by_name_or_in_order(text, values):
    assert named_arguments(text, ["dish", "mood"]) == (values, "")
