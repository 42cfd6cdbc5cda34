"""Requests that are safe to repeat, with errors that name the cause."""

import asyncio
import time
from typing import TypeVar

import msgspec
import tenacity
from msgspec import Struct
from nats.aio.msg import Msg

from natter.agent.errors import AgentError, BusError, JetStreamError, NoAnswer, NoResponders, NotSent, PayloadTooLarge
from natter.agent.events import Failure
from natter.agent.text import decode_json, plain
from natter.bus.connection import Connection, Headers
from natter.bus.jetstream import JetStream
from natter.bus.storage import STORAGE_FULL, is_out_of_storage

T = TypeVar("T")

_LONGEST_DELIVERY_S = 60.0
_RECEIPT_TIMEOUT_S = 1.0
_QUERY_TIMEOUT_S = 10.0
_ASK_TIMEOUT_S = 5.0
_BUSY_TRIES = 10
_ELECTION_S = 5.0
"""A stream that exists has no responder for about this long when its leader is lost."""


class _Outcome(Struct):
    error: Failure | None = None


_OUTCOME = msgspec.json.Decoder(_Outcome)


async def store(js: JetStream, subject: str, data: bytes, timeout_s: float, headers: Headers | None = None) -> None:
    """Publishes until JetStream has the message, for a minute at most. The service knows copies by the ID in them."""
    connection, unsure = js.connection, False

    def worth_repeating(attempt: tenacity.RetryCallState) -> bool:
        nonlocal unsure
        error = attempt.outcome.exception() if attempt.outcome else None
        if isinstance(error, NoAnswer):
            unsure = True
            return True
        if isinstance(error, NoResponders):
            return unsure or (attempt.seconds_since_start or 0) < _ELECTION_S or connection.reconnects > 0
        return isinstance(error, NotSent) and not isinstance(error, PayloadTooLarge) and not connection.is_connected

    stop = tenacity.stop_after_delay(min(timeout_s, _LONGEST_DELIVERY_S))
    wait = tenacity.wait_exponential(0.05, max=1)
    try:
        async for attempt in tenacity.AsyncRetrying(retry=worth_repeating, stop=stop, wait=wait, reraise=True):
            with attempt:
                await js.publish(subject, data, headers, _RECEIPT_TIMEOUT_S * attempt.retry_state.attempt_number)
    except JetStreamError as error:
        if is_out_of_storage(error):
            raise JetStreamError(error.number, f"{STORAGE_FULL}: {error.description}") from None
        raise
    except (NotSent, NoAnswer) as error:
        if unsure:
            raise NoAnswer(f"no receipt for {subject}, though the message may be stored: {error}") from None
        if isinstance(error, NoResponders):
            raise NoResponders(f"no stream takes {subject}: has natter run here, with this prefix?") from None
        raise


async def ask_service(connection: Connection, subject: str, data: bytes, timeout_s: float) -> None:
    """Sends a command through `api.ask` until it has a reply, for a minute at most. The reply is in the outbox too."""
    deadline, refusals = time.monotonic() + min(timeout_s, _LONGEST_DELIVERY_S), 0
    while (left_s := deadline - time.monotonic()) > 0:
        try:
            timeout_s = min(left_s, _ASK_TIMEOUT_S)
            answer = await connection.request(subject, data, timeout_s=timeout_s, fail_if_refused=True)
        except NoAnswer:
            continue
        if not (failure := _decode(answer, _OUTCOME).error):
            return
        # Another replica may get it next, and be able to pass it on.
        if failure.code != "busy" or (refusals := refusals + 1) == _BUSY_TRIES:
            raise AgentError(failure.code, failure.message)
        await asyncio.sleep(0.1)
    raise NoAnswer("the inbox or the storage of NATS is full, and the command got no reply; it may still be done")


async def query(connection: Connection, subject: str, body: object, result: type[T]) -> T:
    """Asks one of the service's `api` endpoints."""
    data = msgspec.json.encode(plain(body))
    answer = await connection.request(subject, data, timeout_s=_QUERY_TIMEOUT_S, fail_if_refused=True)
    if failure := _decode(answer, _OUTCOME).error:
        raise AgentError(failure.code, failure.message)
    return _decode(answer, msgspec.json.Decoder(result))


def _decode(answer: Msg, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decode_json(answer.data, decoder)
    except msgspec.DecodeError as error:
        raise BusError(f"an answer from NATS is not readable: {error}") from None
