"""Real parts to test an agent against: a nats-server, a scripted model and a tool server."""

from natter.testing.model import ScriptedModel, call, fail, say
from natter.testing.nats_server import NatsServer
from natter.testing.tools import ToolServer

__all__ = ["NatsServer", "ScriptedModel", "ToolServer", "call", "fail", "say"]
