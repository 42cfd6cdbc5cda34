"""A stdio server of 2025-11-25, written by hand, with the faults that hand-written servers have."""

import json
import sys

tools = [{"name": "learn"}, {"name": "broken", "inputSchema": {"type": "string"}}, {"description": "no name"}]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


print("starting up")
for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "server/discover" and "--exit" in sys.argv:
        sys.exit("expected initialize")
    elif request["method"] == "server/discover" and "--hang" in sys.argv:
        sys.stdin.read()
    elif request["method"] == "initialize":
        about = {"capabilities": {"tools": {"listChanged": True}}, "serverInfo": {"name": "old", "version": "1"}}
        send(id=request["id"], result={"protocolVersion": "2025-11-25", **about})
    elif request["method"] == "tools/list":
        send(id=request["id"], result={"tools": tools, "nextCursor": "again"})
    elif request["method"] == "tools/call":
        tools.append({"name": "learned"})
        send(method="notifications/tools/list_changed")
        send(id=request["id"], result={"content": [{"type": "text", "text": "done"}]})
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
