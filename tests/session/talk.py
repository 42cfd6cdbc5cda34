"""A library agent on a scripted model with a small window."""

import contextlib

from natter import Agent, ChatModel, MemoryStore
from natter.session.compaction import SYSTEM_PROMPT
from natter.testing import ScriptedModel
from natter.testing.model import count_tokens
from tests.rig import text_of


def words(tokens, label="word"):
    """Text of about so many tokens that starts with the label."""
    return f"{label} {'wine ' * tokens}"[: tokens * 4].strip()


def is_summary(request):
    return text_of(request["messages"][0]) == SYSTEM_PROMPT


def sent(request):
    return "\n".join(map(text_of, request["messages"]))


class Talk:
    """`answer` and `summarise` script the two kinds of request. `statuses` are those of every response."""

    def __init__(self):
        self.model = ScriptedModel(self._script, context_window=4000)
        self.answer = lambda request: "ok"
        self.summarise = lambda request: f"summary {len(self.summaries)}"
        self.summaries, self.statuses, self.compactions = [], [], []
        self.store = MemoryStore()
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        await self._stack.enter_async_context(self.model)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def chat_model(self, window=4000, name="scripted", **settings):
        return ChatModel(name, base_url=self.model.url, api_key_env="", context_window=window, attempts=1, **settings)

    async def agent(self, window=4000, *, hooks=(), llm=None, **options):
        agent = Agent(self.chat_model(window, **llm or {}), hooks=[self, *hooks], store=self.store, **options)
        agent.subscribe(lambda event: event.type == "compaction" and self.compactions.append(event))
        return await self._stack.enter_async_context(agent)

    @property
    def last(self):
        return self.model.requests[-1]

    @property
    def last_tokens(self):
        return count_tokens(self.last)

    @property
    def none_refused(self):
        return set(self.statuses) == {200}

    async def tree(self):
        return await self.store.open("default")

    async def on_response(self, run, status, headers):
        self.statuses.append(status)

    def _script(self, request):
        if not is_summary(request):
            return self.answer(request)
        self.summaries.append(sent(request))
        return self.summarise(request)
