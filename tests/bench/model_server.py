"""The benchmark's model, in a process of its own: python model_server.py PORT SECONDS_BETWEEN_CHUNKS

Asked anything, it calls `tool0` in 6 chunks, or `crunch` if that is the message.
Given the result, it says 50 words in 52 chunks.
If the message is `stall-<number>`, the answer stops halfway, until any such message is asked about a second time.
It does as little as it can, since it shares the machine with what is measured.
"""

import asyncio
import itertools
import json
import re
import sys
from typing import ClassVar

import uvloop

RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
TOOL_ROLE = re.compile(rb'"role": ?"tool"')
STALL = re.compile(rb"stall-\d+")


def http_chunk(*events):
    data = "".join(f"data: {event}\n\n" for event in events).encode()
    return f"{len(data):x}\r\n".encode() + data + b"\r\n"


def completion_chunk(choices, **more):
    return json.dumps(
        {"id": "b", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices} | more
    )


def stream(deltas, finish_reason):
    pieces = [http_chunk(completion_chunk([{"index": 0, "delta": one, "finish_reason": None}])) for one in deltas]
    usage = {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150}
    finish = completion_chunk([{"index": 0, "delta": {}, "finish_reason": finish_reason}])
    return [*pieces, http_chunk(finish) + http_chunk(completion_chunk([], usage=usage), "[DONE]") + b"0\r\n\r\n"]


def call_delta(**fields):
    return {"tool_calls": [{"index": 0} | fields]}


ANSWER = stream([{"role": "assistant", "content": ""}, *({"content": f"word{n} "} for n in range(50))], "stop")
HALF = len(ANSWER) // 2
CALL = stream(
    [
        {"role": "assistant"}
        | call_delta(id="call_########", type="function", function={"name": "tool0", "arguments": ""}),
        *(call_delta(function={"arguments": piece}) for piece in ('{"va', 'lue"', ':"Tur', 'in"}')),
    ],
    "tool_calls",
)


class Connection(asyncio.Protocol):
    call_numbers = itertools.count()
    stalled: ClassVar = {}
    """By message: the connection that is owed the rest of its answer, or None once it has that."""

    def __init__(self, pace_s):
        self.pace_s, self.buffer, self.request_size = pace_s, bytearray(), None

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.buffer += data
        if self.request_size is None and (head_end := self.buffer.find(b"\r\n\r\n")) >= 0:
            self.request_size = head_end + 4 + int(CONTENT_LENGTH.search(self.buffer, 0, head_end)[1])
        if self.request_size is not None and len(self.buffer) >= self.request_size:
            after_tool = TOOL_ROLE.match(self.buffer, self.buffer.rfind(b'"role"'))
            pieces = (
                ANSWER if after_tool else [CALL[0].replace(b"########", b"%08d" % next(self.call_numbers)), *CALL[1:]]
            )
            if not after_tool and b'"crunch"}]' in self.buffer[-40:]:
                pieces[0] = pieces[0].replace(b'"name": "tool0", ', b'"name": "crunch",')
            stall = after_tool and STALL.search(self.buffer)
            self.buffer, self.request_size = bytearray(), None
            if stall and self.should_stall(bytes(stall[0])):
                self.transport.write(b"".join([RESPONSE_HEAD, *ANSWER[:HALF]]))
            elif self.pace_s:
                self.send_paced(RESPONSE_HEAD, iter(pieces))
            else:
                self.transport.write(b"".join([RESPONSE_HEAD, *pieces]))

    def should_stall(self, message):
        if message not in self.stalled:
            self.stalled[message] = self.transport
            return True
        for key, transport in self.stalled.items():
            self.stalled[key] = None
            if transport and not transport.is_closing():
                transport.write(b"".join(ANSWER[HALF:]))
        return False

    def send_paced(self, piece, rest):
        if not self.transport.is_closing():
            self.transport.write(piece)
            if following := next(rest, None):
                asyncio.get_running_loop().call_later(self.pace_s, self.send_paced, following, rest)


async def main(port, pace_s):
    server = await asyncio.get_running_loop().create_server(lambda: Connection(pace_s), "127.0.0.1", port, backlog=4096)
    print("listening", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), float(sys.argv[2])))
