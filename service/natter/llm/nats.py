"""Carries one attempt to a model gateway on NATS, in a msghandler envelope."""

from natter.agent.errors import BusError, ContextOverflow, ModelRejected, PayloadTooLarge
from natter.agent.model import ModelRequest
from natter.bus.connection import Connection
from natter.llm.api import encode
from natter.llm.http import checked_headers
from natter.llm.reader import AnswerReader
from natter.llm.retry import FailedAttempt, from_response
from natter.llm.settings import ModelSettings
from natter.protocol import msghandler


class NatsChannel:
    def __init__(self, settings: ModelSettings, connection: Connection) -> None:
        self._settings, self._connection = settings, connection
        self._subject = settings.subject or ""
        self._timeout_s = min(settings.first_token_timeout_s, settings.timeout_s)

    async def send(self, body: bytes, key: str, request: ModelRequest, reader: AnswerReader) -> None:
        payload = msghandler.Payload.of("msg", "dictionary", body)
        envelope = msghandler.encode([payload], send_to=self._subject, purpose="text2text")
        signed = {"Authorization": f"Bearer {key}"} if key else {}
        headers = checked_headers({**self._settings.headers, **signed, **(request.headers or {})}) or None
        try:
            reply = await self._connection.request(self._subject, envelope, timeout_s=self._timeout_s, headers=headers)
        except PayloadTooLarge as error:
            raise self._too_large(request, error) from None
        except BusError as error:
            raise FailedAttempt(f"the model on NATS failed: {error}") from None
        reply_headers = {name.lower(): value for name, value in (reply.headers or {}).items()}
        code = reply_headers.get("nats-service-error-code", "200")
        status = int(code) if len(code) == 3 and code.isdecimal() else 500
        if request.on_response:
            await request.on_response(status, reply_headers)
        if status != 200:
            raise from_response(status, reply_headers, reply_headers.get("nats-service-error", "").encode())
        reader.feed(_completion(reply.data))

    async def aclose(self) -> None:
        """The connection belongs to the caller."""

    def _too_large(self, request: ModelRequest, error: PayloadTooLarge) -> Exception:
        """Compaction helps, unless the newest message is the cause."""
        newest = sum(len(encode(message.content)) for message in request.messages[-1:])
        if newest > self._connection.max_payload / 2:
            return ModelRejected(f"the message is too large for the model on NATS: {error}", blames_content=True)
        return ContextOverflow(f"the history is too large for the model on NATS: {error}")


def _completion(data: bytes) -> bytes:
    try:
        payload = msghandler.decode(data).first()
        completion = payload.read()
    except ValueError as error:
        raise FailedAttempt(f"the model on NATS sent an unreadable reply: {error}") from None
    if payload.payload_type == "text" and not completion.lstrip().startswith(b"{"):
        return encode({"content": completion.decode(errors="replace")})
    return completion
