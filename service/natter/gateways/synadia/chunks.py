"""The messages that go to one caller's reply subject."""

import re

import msgspec

from natter.agent.errors import AgentError
from natter.agent.messages import Image
from natter.bus.connection import Connection
from natter.protocol.responses import HEADER_ROOM, fit

_STATUS = {
    "invalid_message": "400",
    "too_large": "400",
    "context_overflow": "400",
    "blocked": "403",
    "not_found": "404",
    "aborted": "409",
    "busy": "429",
    "rate_limited": "429",
    "budget_exceeded": "429",
}
_MOST_BYTES_A_CHARACTER = len(r"\u0000")
_MAX_DESCRIPTION_CHARS = 300
_INLINE_IMAGE = re.compile(r"data:image/([\w.+-]+);base64,")


class Chunks:
    def __init__(self, connection: Connection, subject: str) -> None:
        self._connection, self._subject = connection, subject
        self._first_response_on: int | None = None
        self._dropped_response = False

    @property
    def may_have_holes(self) -> bool:
        """What was on its way when the connection broke is gone, and the caller cannot tell."""
        return self._dropped_response or self._first_response_on not in (None, self._connection.number)

    def status(self, word: str) -> None:
        self._send("status", word)

    def text(self, text: str) -> None:
        step = (self._connection.max_payload - HEADER_ROOM) // _MOST_BYTES_A_CHARACTER
        for start in range(0, len(text), step):
            self._respond(text[start : start + step])

    def image(self, image: Image, number: int) -> None:
        if not (inline := _INLINE_IMAGE.match(image.url)):
            self.text(f"\n{image.url}\n")
            return
        if len(image.url) > self._connection.max_payload - HEADER_ROOM:
            raise AgentError("internal", "an image in the answer is too large for a NATS message")
        attachment = {"filename": f"image-{number}.{inline[1]}", "content": image.url[inline.end() :]}
        self._respond({"text": "", "attachments": [attachment]})

    def query(self, query_id: str, reply_subject: str, question: str) -> bool:
        return self._send("query", {"id": query_id, "reply_subject": reply_subject, "prompt": question})

    def end(self) -> None:
        self._connection.notify(self._subject)

    def fail(self, code: str, message: str, **details: str) -> None:
        """Ends the stream too. The header repeats the cause, since Synadia's client shows nothing else."""
        description = re.sub(r"[^!-~]+", " ", f"{code}: {message}"[:_MAX_DESCRIPTION_CHARS]).strip()
        headers = {"Nats-Service-Error-Code": _STATUS.get(code, "500"), "Nats-Service-Error": description}
        body = fit({"error": code, "message": message} | details, self._connection.max_payload)
        if self._connection.notify(self._subject, body, headers=headers):  # alone, a terminator would mean success
            self.end()

    def _respond(self, data: object) -> None:
        if self._first_response_on is None:
            self._first_response_on = self._connection.number
        chunk = msgspec.json.encode({"type": "response", "data": data})
        self._dropped_response |= not self._connection.notify(self._subject, chunk)

    def _send(self, kind: str, data: object) -> bool:
        return self._connection.notify(self._subject, fit({"type": kind, "data": data}, self._connection.max_payload))
