"""When one of these fails after an upgrade of nats-py, read what changed there against bus/nats_py.py."""

import ast
import inspect
import itertools
import pathlib
import re
import subprocess
import sys

from hypothesis import given, strategies
from nats.aio.client import Client
from nats.aio.subscription import Subscription
from nats.aio.transport import TcpTransport
from nats.micro.request import Request
from nats.micro.service import Service

import natter
from natter.bus import nats_py

METHODS = {
    Client: {
        "_attempt_reconnect": "async self",
        "_connect_command": "self",
        "_process_err": "async self err_msg",
        "_process_headers": "async self headers",
        "_process_info": "async self info initial_connection",
        "_process_msg": "async self sid subject reply data headers",
        "_process_op_err": "async self e",
        "_remove_sub": "self sid max_msgs",
    },
    Service: {f"_handle_{verb}_request": "async self msg" for verb in ("ping", "info", "stats")},
}
ATTRIBUTES = {
    Client: "_error_cb _flush_queue _max_payload _pending _pending_data_size _ps _public_nkey _server_info _status "
    "_transport",
    Subscription: "_id",
    TcpTransport: "_io_writer",
    Request: "_msg",
}
OWN = {"_if_allowed", "_inline", "_hang_up", "_reply_subjects", "_unread"}
PRIVATE = {name for names in METHODS.values() for name in names} | set(" ".join(ATTRIBUTES.values()).split())


def test_the_private_methods_are_still_called_and_take_the_same_arguments():
    for owner, methods in METHODS.items():
        package = "".join(path.read_text() for path in pathlib.Path(inspect.getfile(owner)).parents[1].rglob("*.py"))
        for name, expected in methods.items():
            method = getattr(owner, name)
            words = ["async"] * inspect.iscoroutinefunction(method) + list(inspect.signature(method).parameters)
            assert (name, " ".join(words)) == (name, expected)
            assert re.search(rf"\.{name}\b", package), name


def test_the_private_attributes_are_still_set_and_natters_own_are_not():
    for owner, names in ATTRIBUTES.items():
        assigned = set(re.findall(r"self\.(_\w+)(?:: [^=\n]+)? = ", inspect.getsource(owner)))
        assert set(names.split()) <= assigned
        assert not OWN & (assigned | set(dir(owner)))


def test_the_lists_are_complete_and_no_other_module_reaches_into_nats_py():
    def private_names(path, of_others):
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        names = {node.attr for node in nodes if not (of_others and ast.unparse(node.value) in ("self", "super()"))}
        return {name for name in names if re.match(r"_[a-z]", name)}

    own_file = pathlib.Path(nats_py.__file__)
    assert private_names(own_file, of_others=False) - OWN == PRIVATE
    for path in set(pathlib.Path(natter.__file__).parent.rglob("*.py")) - {own_file}:
        if re.search(r"^(from|import) (nats|natter\.bus)\b", path.read_text(), re.MULTILINE):
            assert not private_names(path, of_others=True) & PRIVATE, path


def test_using_the_client_leaves_nats_py_as_it_was(nats_url):
    script = f"""
import asyncio, inspect, sys, nats, nats.micro
def contents():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "nats"]
    classes = [one for module in modules for one in vars(module).values() if inspect.isclass(one)]
    return {{(owner, key): id(value) for owner in modules + classes for key, value in vars(owner).items()}}
async def main():
    from natter import Client
    async with Client("ann", {nats_url!r}):
        pass
before = contents()
asyncio.run(main())
after = contents()
print([key for key in before if after[key] != before[key]])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


@given(strategies.lists(strategies.integers(0, 200)))
async def test_messages_are_read_wherever_the_bytes_are_split(cuts):
    heard = []

    class Listener:
        async def _process_msg(self, *message):
            heard.append(message)

        async def _process_ping(self):
            heard.append("ping")

    wire = (
        b"MSG a 1 6\r\nPING\r\n\r\nPING\r\nMSG b\x0c\r.c 2 7 0\r\n\r\n"
        b"HMSG \xff.d 3 \xfe 12 14\r\nNATS/1.0\r\n\r\nhi\r\nHMSG \xc3\xa9 4 12 12\r\nNATS/1.0\r\n\r\n\r\n"
    )
    parser, edges = nats_py._MessageParser(Listener()), [0, *sorted(cuts), len(wire)]
    for start, end in itertools.pairwise(edges):
        await parser.parse(wire[start:end])
    assert heard == [
        (1, b"a", b"", b"PING\r\n", b""),
        "ping",
        (2, b"b\x0c\r.c", b"7", b"", b""),
        (3, b"%FF.d", b"", b"hi", b"NATS/1.0\r\n\r\n"),
        (4, "é".encode(), b"", b"", b"NATS/1.0\r\n\r\n"),
    ]
