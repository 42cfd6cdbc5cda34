"""PostgreSQL transactions that end in time, and whose errors hold no password."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Self, TypeAlias

import asyncpg

from natter.agent.errors import ToolError
from natter.demo.cellar import Unavailable

Transaction: TypeAlias = "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]"

_TIMEOUT_S = 10
_CONNECTIONS = 8
# A server process that is frozen must not hold a wine's lock against the others for good.
_SESSION = {"application_name": "natter-shop", "idle_in_transaction_session_timeout": f"{_TIMEOUT_S}s"}

_WRONG_URL = (ValueError, LookupError, OverflowError)
_FAILURES = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, *_WRONG_URL)
_WRONG_SETTING = {
    "0A000": "the server needs the extension pgvector",
    "28000": "the login was refused",
    "28P01": "the login was refused",
    "3D000": "there is no database of that name",
    "42501": "the user lacks a privilege",
}


class Pool:
    """Connects when a connection is needed, so the database may start late or restart."""

    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._pool = pool

    @classmethod
    async def open(cls, url: str) -> Self:
        return cls(await asyncpg.create_pool(url, min_size=0, max_size=_CONNECTIONS, server_settings=_SESSION))

    def close(self) -> None:
        self._pool.terminate()

    @contextlib.asynccontextmanager
    async def transaction(self) -> AsyncIterator[Transaction]:
        committing = False
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._connection() as db:
                await db.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
                try:
                    yield db
                except ToolError:
                    await db.execute("ROLLBACK")
                    raise
                committing = True
                await db.execute("COMMIT")
        except _FAILURES as error:
            raise _explained(error, committing) from None

    @contextlib.asynccontextmanager
    async def _connection(self) -> AsyncIterator[Transaction]:
        async with self._pool.acquire(timeout=_TIMEOUT_S) as db:
            try:
                yield db
            except (Exception, asyncio.CancelledError) as error:
                if not isinstance(error, ToolError):  # an orderly end would wait for a server that may never answer
                    with contextlib.suppress(asyncpg.InterfaceError):  # it has left the pool already
                        db.terminate()
                raise


def _explained(error: Exception, committing: bool) -> ToolError:
    """The driver's own message can quote the URL, or a piece of the password that it took for the host."""
    if cause := _WRONG_SETTING.get(getattr(error, "sqlstate", "")):
        return ToolError(f"The shop's database cannot be used: {cause}.")
    if isinstance(error, _WRONG_URL) and not isinstance(error, OSError | asyncpg.DataError):
        return ToolError("The shop's database cannot be used: its URL is malformed.")
    outcome = " It failed while committing: outcome unknown." if committing else ""
    return Unavailable(f"The shop's database is unavailable: {type(error).__name__}.{outcome}")
