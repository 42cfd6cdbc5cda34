from pathlib import Path

from natter import Agent
from natter.agent.messages import text_of

FIXTURE = Path(__file__).parents[1] / "fixtures" / "session-v1.jsonl"


async def echo(request):
    """Lists what the user has said."""
    return "|".join(text_of(one.content) for one in request.messages if one.__struct_config__.tag == "user")


async def say(store, session_id, *texts):
    """The last answer of a new agent on that session."""
    async with Agent(echo, store=store, session_id=session_id) as agent:
        return [(await agent.prompt(text)).text for text in texts][-1]


def entry_saying(tree, text):
    return next(e.id for e in tree.entries.values() if e.type == "message" and text_of(e.message.content) == text)
