"""A Python agent library on the standard turn, with its history in memory and its tools in this process.

python python.py NAME MODEL_URL SENDERS TURNS

Each peer is an async generator: one conversation, which yields the text of an answer for each turn.
"""

import asyncio
import functools
import json
import sys
import time
import uuid

import uvloop

NAME, URL = sys.argv[1:3]
PROMPT, QUESTION = "You are a helpful assistant.", "weather?"


def weather_tool(name):
    async def weather(value: str) -> str:
        """The weather in a city."""
        return f"Sunny in {value}"

    weather.__name__ = name
    return weather


TOOLS = [weather_tool(f"tool{number}") for number in range(10)]

if NAME == "Agno":
    from agno.agent import Agent
    from agno.db.in_memory import InMemoryDb
    from agno.models.openai.like import OpenAILike

    MODEL = OpenAILike(id="m", api_key="none", base_url=URL)

    async def conversation():
        memory = {"db": InMemoryDb(), "add_history_to_context": True, "num_history_runs": 100}
        agent = Agent(model=MODEL, instructions=PROMPT, tools=TOOLS, telemetry=False, **memory)
        while True:
            events = agent.arun(QUESTION, session_id="s", stream=True)
            yield "".join([str(getattr(event, "content", "")) async for event in events])

elif NAME == "OpenAI Agents SDK":
    import agents
    import openai

    agents.set_tracing_disabled(True)
    MODEL = agents.OpenAIChatCompletionsModel("m", openai.AsyncOpenAI(api_key="none", base_url=URL))
    AGENT = agents.Agent(name="bench", model=MODEL, instructions=PROMPT, tools=list(map(agents.function_tool, TOOLS)))

    async def conversation():
        history = []
        while True:
            run = agents.Runner.run_streamed(AGENT, [*history, {"role": "user", "content": QUESTION}])
            await exhaust(run.stream_events())
            history = run.to_input_list()
            yield run.final_output

elif NAME == "LangGraph":
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    MODEL = ChatOpenAI(model="m", api_key="none", base_url=URL)
    GRAPH = create_agent(MODEL, TOOLS, checkpointer=InMemorySaver(), system_prompt=PROMPT)

    async def conversation():
        thread = {"configurable": {"thread_id": uuid.uuid4().hex}}
        ask = functools.partial(GRAPH.astream, config=thread, stream_mode="messages")
        while True:
            yield "".join([str(piece.content) async for piece, _ in ask({"messages": [("user", QUESTION)]})])

elif NAME == "Pydantic AI":
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    MODEL = OpenAIChatModel("m", provider=OpenAIProvider(api_key="none", base_url=URL))
    AGENT = pydantic_ai.Agent(MODEL, instructions=PROMPT, tools=TOOLS)

    async def conversation():
        history = None
        while True:
            run = await AGENT.run(
                QUESTION, message_history=history, event_stream_handler=lambda _, events: exhaust(events)
            )
            history = run.all_messages()
            yield run.output


async def exhaust(events):
    async for _ in events:
        pass


async def talk(turns):
    answers, began = conversation(), time.perf_counter()
    for _ in range(turns):
        assert "word49" in await anext(answers)
    await answers.aclose()
    return time.perf_counter() - began


async def main(senders, turns):
    await asyncio.gather(*(talk(2) for _ in range(10)))
    before = time.process_time()
    durations = await asyncio.gather(*(talk(turns) for _ in range(senders)))
    to_ms = 1000 / (senders * turns)
    print(json.dumps({"cpu_ms": (time.process_time() - before) * to_ms, "turn_ms": sum(durations) * to_ms}))


uvloop.run(main(*map(int, sys.argv[3:])))
