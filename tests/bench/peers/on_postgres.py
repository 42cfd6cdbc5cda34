"""LangGraph or DBOS on PostgreSQL, with its tools in this process. durable_systems.py has what it reads and writes.

python on_postgres.py NAME MODEL_URL DATABASE_URL WORKER_ID
"""

import asyncio
import functools
import json
import os
import sys
import traceback

import uvloop
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

NAME, URL, DATABASE_URL, WORKER_ID = sys.argv[1:]
PROMPT = "You are a helpful assistant."
calls = 0


def weather_tool(name):
    async def weather(value: str) -> str:
        """The weather in a city."""
        global calls
        calls += 1
        return f"Sunny in {value}"

    weather.__name__ = name
    return weather


TOOLS = {f"tool{number}": weather_tool(f"tool{number}") for number in range(10)}


async def langgraph(pool):
    """LangChain's agent. With `durability="sync"` each step is stored before the next begins, as in the others."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

    checkpointer = AsyncPostgresSaver(pool)
    await checkpointer.setup()
    model = ChatOpenAI(model="m", api_key="none", base_url=URL)
    graph = create_agent(model, list(TOOLS.values()), checkpointer=checkpointer, system_prompt=PROMPT)

    async def answer(conversation, message_id, text, orphaned_by):
        thread = {"configurable": {"thread_id": conversation}}
        resumes = orphaned_by and (await graph.aget_state(thread)).next
        update = None if resumes else {"messages": [{"role": "user", "content": text, "id": message_id}]}
        pieces = graph.astream(update, thread, stream_mode="messages", durability="sync")
        return "".join([str(piece.content) async for piece, _ in pieces])

    return answer


async def dbos(pool):
    """A workflow for each message, and a step for each call. DBOS has no agent, so this is one on OpenAI's SDK."""
    import openai
    from dbos import DBOS, SetWorkflowID
    from psycopg.types.json import Jsonb

    DBOS(config={"name": "bench", "system_database_url": DATABASE_URL, "executor_id": WORKER_ID, "log_level": "ERROR"})
    client = openai.AsyncOpenAI(api_key="none", base_url=URL)
    schema = {"type": "object", "properties": {"value": {"type": "string"}}, "required": ["value"]}
    offered = [
        {"type": "function", "function": {"name": name, "description": tool.__doc__, "parameters": schema}}
        for name, tool in TOOLS.items()
    ]

    async def sql(statement, *values):
        async with pool.connection() as connection:
            cursor = await connection.execute(statement, values)
            return await cursor.fetchall() if cursor.description else None

    @DBOS.step()
    async def ask_model(conversation, new):
        """Reads the history itself, since what a step returns is stored again."""
        rows = await sql("SELECT messages FROM turns WHERE conversation = %s ORDER BY number", conversation)
        messages = [{"role": "system", "content": PROMPT}, *(one for row in rows for one in row["messages"]), *new]
        text, tool_calls = "", {}
        async for chunk in await client.chat.completions.create(
            model="m", messages=messages, tools=offered, stream=True
        ):
            for delta in (choice.delta for choice in chunk.choices):
                text += delta.content or ""
                for part in delta.tool_calls or ():
                    first = {
                        "id": part.id,
                        "type": "function",
                        "function": {"name": part.function.name, "arguments": ""},
                    }
                    tool_calls.setdefault(part.index, first)["function"]["arguments"] += part.function.arguments or ""
        return {"role": "assistant", "content": text} | ({"tool_calls": [*tool_calls.values()]} if tool_calls else {})

    @DBOS.step()
    async def call_tool(call):
        result = await TOOLS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
        return {"role": "tool", "tool_call_id": call["id"], "content": result}

    @DBOS.step()
    async def save(conversation, message_id, new):
        insert = "INSERT INTO turns (conversation, id, messages) VALUES (%s, %s, %s) ON CONFLICT DO NOTHING"
        await sql(insert, conversation, message_id, Jsonb(new))

    @DBOS.workflow()
    async def turn(conversation, message_id, text):
        new = [{"role": "user", "content": text}]
        while new[-1]["role"] != "assistant":
            new.append(said := await ask_model(conversation, new))
            new += [await call_tool(call) for call in said.get("tool_calls", ())]
        await save(conversation, message_id, new)
        return new[-1]["content"]

    @functools.cache
    def take_over(worker_id):
        """DBOS recovers its own workflows as it starts. Those of another process it recovers when it is told to."""
        return asyncio.create_task(DBOS.recover_workflows_async([worker_id]))

    async def answer(conversation, message_id, text, orphaned_by):
        if not orphaned_by:
            with SetWorkflowID(message_id):
                return await turn(conversation, message_id, text)
        if orphaned_by != WORKER_ID:
            await take_over(orphaned_by)
        return await (await DBOS.retrieve_workflow_async(message_id)).get_result(polling_interval_sec=0.05)

    columns = "conversation text, id text, number bigserial, messages jsonb, PRIMARY KEY (conversation, id)"
    await sql(f"CREATE TABLE IF NOT EXISTS turns ({columns})")
    DBOS.launch()
    return answer


async def respond(answer, request):
    conversation = request["conversation"] or request["id"]
    text = await answer(conversation, request["id"], request["text"], request.get("orphaned_by"))
    print(json.dumps({"id": request["id"], "conversation": conversation, "text": text, "calls": calls}), flush=True)


async def main():
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    pool = AsyncConnectionPool(DATABASE_URL, max_size=20, kwargs=options, open=False)
    async with pool, asyncio.TaskGroup() as tasks:
        answer, requests = await {"LangGraph": langgraph, "DBOS": dbos}[NAME](pool), asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(requests), sys.stdin)
        print("ready", flush=True)
        async for line in requests:
            tasks.create_task(respond(answer, json.loads(line)))


try:
    uvloop.run(main())
except Exception:
    traceback.print_exc()
    os._exit(1)  # DBOS's threads would keep the process, and so the benchmark, waiting
