"""What asyncio lacks for exact cancellation."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
Job = Coroutine[Any, Any, T]


def discard(task: "asyncio.Future[Any]") -> None:
    """Cancels it, and keeps asyncio from logging an error that nobody will ask for."""
    task.cancel()
    task.add_done_callback(lambda done: done.cancelled() or done.exception())


async def within(seconds: float, job: Job[T]) -> T:
    """Like `asyncio.wait_for`, which before Python 3.12 can swallow a cancellation."""
    task = asyncio.create_task(job)
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            raise TimeoutError("no reply in time")
        return task.result()
    finally:
        discard(task)


async def despite_cancellation(start: Callable[[], Job[T]]) -> T:
    """Runs a bounded, repeatable job to its end. A cancellation that comes meanwhile is raised afterwards."""
    cancellation = None
    task = asyncio.create_task(start())
    while not task.done() or task.cancelled():
        # `asyncio.run` cancels every task as it ends, shielded or not.
        if task.cancelled():
            task = asyncio.create_task(start())
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation
    return task.result()


async def as_they_finish(jobs: Iterable[Job[T]]) -> AsyncGenerator[tuple[int, T], None]:
    """Yields (index, value). Closing it cancels the unfinished jobs and waits for their cleanup."""
    finished: asyncio.Queue[asyncio.Task[T]] = asyncio.Queue()
    tasks: dict[asyncio.Task[T], int] = {}
    try:
        for index, job in enumerate(jobs):
            task = asyncio.create_task(job)
            task.add_done_callback(finished.put_nowait)
            tasks[task] = index
        while tasks:
            task = await finished.get()
            yield tasks.pop(task), task.result()
    finally:
        for task in tasks:
            discard(task)
        if tasks:
            await asyncio.wait(tasks)


async def in_order(jobs: Iterable[Job[T]]) -> list[T]:
    """Like `asyncio.gather`, but an error cancels the other jobs and waits for their cleanup."""
    values = {index: value async for index, value in as_they_finish(jobs)}
    return [values[index] for index in sorted(values)]
