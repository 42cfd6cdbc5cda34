"""The HTTP of standard turns and nothing else: python -m tests.bench.http_alone MODEL_URL SENDERS TURNS PACED

It is the least that a turn can cost on natter's transport. Like natter, it reads a paced stream once a beat.
"""

import asyncio
import json
import sys
import time

import httpx
import uvloop
from httpx_aiohttp import AiohttpTransport

from natter.agent.run import BEAT_S

BODIES = [json.dumps({"messages": [{"role": role, "content": "x" * 3000}]}).encode() for role in ("user", "tool")]


async def main(url, senders, turns, paced):
    async def talk(turns):
        for body in BODIES * turns:
            response = await transport.handle_async_request(httpx.Request("POST", url, content=body))
            async for packet in response.stream:
                if paced and b"[DONE]" not in packet:
                    await asyncio.sleep(BEAT_S)
            await response.aclose()

    async with AiohttpTransport(limits=httpx.Limits(max_connections=None)) as transport:
        await asyncio.gather(*(talk(1) for _ in range(senders)))
        began = time.process_time()
        await asyncio.gather(*(talk(turns) for _ in range(senders)))
        print((time.process_time() - began) / (senders * turns) * 1000)


if __name__ == "__main__":
    uvloop.run(main(httpx.URL(f"{sys.argv[1]}/chat/completions"), *map(int, sys.argv[2:])))
