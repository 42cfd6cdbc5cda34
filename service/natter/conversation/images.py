"""Reads a session's images for as long as a model or a hook needs them."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from natter.agent.messages import Message
from natter.conversation.job import Job
from natter.session.images import ImageLimits, newest_images, stored_size


def with_images(job: Job, messages: Sequence[Message]) -> contextlib.AbstractAsyncContextManager[Sequence[Message]]:
    """Messages of the job's branch, with their newest images. Never nested, so no holder waits for another."""
    limits = job.session.image_limits
    if limits and job.session.state.branch.stored_image_bytes:
        return _read(job, messages, limits)
    return contextlib.nullcontext(messages)


@contextlib.asynccontextmanager
async def _read(job: Job, messages: Sequence[Message], limits: ImageLimits) -> AsyncIterator[Sequence[Message]]:
    newest = newest_images(messages, limits.request_chars)
    async with contextlib.AsyncExitStack() as stack:
        if size := stored_size(newest):
            with job.waiting():
                await stack.enter_async_context(limits.hold(size))
        yield await job.session.read_images(newest)
