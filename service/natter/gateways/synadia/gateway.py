"""This replica as one instance of the micro service `agents`."""

import asyncio
import contextlib

import msgspec
import structlog
from nats.aio.msg import Msg
from nats.micro.request import Request

from natter.agent.errors import AgentError, NatterError
from natter.agent.text import timestamp
from natter.bus.nats_py import GuardedService, message_of
from natter.gateways.synadia.chunks import Chunks
from natter.gateways.synadia.relay import Backend, Relay
from natter.gateways.synadia.request import Prompt, read_prompt
from natter.gateways.synadia.settings import SynadiaSettings
from natter.protocol.subjects import is_allowed

log = structlog.get_logger()

_SERVICE = _QUEUE_GROUP = "agents"
_AGENT = "natter"
_ROOM_FOR_REWRITING = 4096


class Gateway:
    def __init__(
        self,
        backend: Backend,
        settings: SynadiaSettings,
        reply_subjects: list[str],
        message_bytes: int,
    ) -> None:
        self._backend, self._settings, self._reply_subjects = backend, settings, reply_subjects
        self._connection = backend.connection
        limit = min(message_bytes, self._connection.max_payload)
        self._max_bytes = max(limit - _ROOM_FOR_REWRITING, (limit + 1) // 2)
        self._limits = {"max_payload": f"{self._max_bytes}B", "attachments_ok": "true"}
        self._name = settings.name or backend.prefix.replace(".", "_")
        self._identity = {"agent": _AGENT, "owner": settings.owner, "session": self._name, "protocol_version": "0.3"}
        self._service: GuardedService | None = None
        self._prompts: set[asyncio.Task[None]] = set()
        self._is_leaving = False

    async def start(self, description: str) -> None:
        self._service = GuardedService(
            self._connection.client,
            self._reply_subjects,
            name=_SERVICE,
            description=description,
            metadata=self._identity,
        )
        await self._service.start()
        for verb, handler, metadata in (("prompt", self._on_prompt, self._limits), ("status", self._on_status, None)):
            await self._service.add_endpoint(
                name=verb, subject=self._subject(verb), queue_group=_QUEUE_GROUP, handler=handler, metadata=metadata
            )

    async def send_heartbeats(self) -> None:
        while True:
            if not self._is_leaving:
                self._connection.notify(self._subject("hb"), self._heartbeat())
            await asyncio.sleep(self._settings.heartbeat_s)

    async def stop(self) -> None:
        """Takes no more prompts. Those under way go on."""
        self._is_leaving = True
        if self._service and self._connection.is_connected:
            await self._service.stop()

    async def drain(self, seconds: float) -> None:
        """Gives the prompts under way so long, and ends the rest with an error."""
        if self._prompts:
            await asyncio.wait(self._prompts, timeout=seconds)
        if self._prompts:
            self.close()
            await asyncio.wait(self._prompts, timeout=1)

    def close(self) -> None:
        for task in self._prompts:
            task.cancel()

    async def _on_status(self, request: Request) -> None:
        if message := self._answerable(request):
            self._connection.notify(message.reply, self._heartbeat())

    async def _on_prompt(self, request: Request) -> None:
        """micro runs one handler at a time, so each prompt gets a task."""
        if not (message := self._answerable(request)):
            return
        chunks = Chunks(self._connection, message.reply)
        try:
            if len(self._prompts) >= self._settings.max_prompts:
                raise AgentError("busy", "too many prompts are under way")
            prompt = read_prompt(message.data, self._max_bytes)
        except AgentError as error:
            chunks.fail(error.code, error.message)
            return
        chunks.status("ack")
        relay = Relay(self._backend, self._settings, prompt, chunks, self._backend.trace_headers(message.headers or {}))
        task = asyncio.create_task(self._serve(relay, prompt, chunks))
        self._prompts.add(task)
        task.add_done_callback(self._prompts.discard)

    async def _serve(self, relay: Relay, prompt: Prompt, chunks: Chunks) -> None:
        try:
            await relay.run()
        except asyncio.CancelledError:
            if self._is_leaving:
                chunks.fail("draining", "this replica is stopping; a prompt that was stored will still be run")
            raise
        except AgentError as error:
            chunks.fail(error.code, error.message)
        except NatterError as error:
            chunks.fail("internal", str(error))
        except Exception:
            log.exception("prompt_failed", session_id=prompt.sender_id, message_id=prompt.message_id)
            chunks.fail("internal", "an unexpected error; the service's log has the details")
        else:
            if prompt.is_one_off:
                with contextlib.suppress(NatterError, OSError):  # the sweep tries again
                    await self._backend.erase_one_off(prompt.sender_id)

    def _answerable(self, request: Request) -> Msg | None:
        message = message_of(request)
        if is_allowed(message.reply, self._reply_subjects):
            return message
        log.warning("synadia_reply_subject_refused", subject=message.subject)
        return None

    def _subject(self, verb: str) -> str:
        return f"agents.{verb}.{_AGENT}.{self._settings.owner}.{self._name}"

    def _heartbeat(self) -> bytes:
        assert self._service
        endpoints = {"prompt": {"subject": self._subject("prompt"), "metadata": self._limits}}
        beat = {"instance_id": self._service.id, "ts": timestamp(), "interval_s": self._settings.heartbeat_s}
        return msgspec.json.encode({**self._identity, **beat, "endpoints": endpoints})
