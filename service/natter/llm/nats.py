"""Carries one attempt to a model gateway on NATS, in a msghandler envelope."""

from nats.aio.msg import Msg

from natter.agent.errors import BusError, ContextOverflow, ModelRejected, PayloadTooLarge
from natter.agent.model import ModelRequest
from natter.bus.connection import Connection, Headers
from natter.bus.links import NO_LINKS, Links
from natter.llm.api import encode
from natter.llm.http import checked_headers
from natter.llm.reader import AnswerReader
from natter.llm.retry import FailedAttempt, from_response
from natter.llm.settings import ModelSettings
from natter.protocol import msghandler


class NatsChannel:
    def __init__(self, settings: ModelSettings, connection: Connection, links: Links | None) -> None:
        self._settings, self._connection, self._links = settings, connection, links or NO_LINKS
        self._subject = settings.subject or ""
        self._timeout_s = min(settings.first_token_timeout_s, settings.timeout_s)

    async def send(self, body: bytes, key: str, request: ModelRequest, reader: AnswerReader) -> None:
        signed = {"Authorization": f"Bearer {key}"} if key else {}
        headers = checked_headers({**self._settings.headers, **signed, **(request.headers or {})}) or None
        try:
            reply = await self._links.request("msg", body, lambda payload: self._request(payload, headers))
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
        reader.feed(await _completion(reply.data, self._links))

    async def aclose(self) -> None:
        """The connection belongs to the caller."""

    async def _request(self, payload: msghandler.Payload, headers: Headers | None) -> Msg:
        envelope = msghandler.encode([payload], send_to=self._subject, purpose="text2text")
        return await self._connection.request(self._subject, envelope, timeout_s=self._timeout_s, headers=headers)

    def _too_large(self, request: ModelRequest, error: PayloadTooLarge) -> Exception:
        """Compaction helps, unless the newest message is the cause."""
        newest = sum(len(encode(message.content)) for message in request.messages[-1:])
        if newest > self._connection.max_payload / 2 and not self._links.can_upload(2 * newest):
            return ModelRejected(f"the message is too large for the model on NATS: {error}", blames_content=True)
        return ContextOverflow(f"the history is too large for the model on NATS: {error}")


async def _completion(data: bytes, links: Links) -> bytes:
    try:
        payload = msghandler.decode(data).first()
        completion = await links.read(payload)
    except ValueError as error:
        raise FailedAttempt(f"the model on NATS sent an unreadable reply: {error}") from None
    if payload.payload_type == "text" and not completion.lstrip().startswith(b"{"):
        return encode({"content": completion.decode(errors="replace")})
    return completion
