"""The event loop on which the blocking client runs the async one: a thread for each process."""

import asyncio
import atexit
import concurrent.futures
import os
import socket
import sys
import threading
from collections.abc import AsyncGenerator, Generator
from typing import Any, TypeVar

from ._tasks import Job

T = TypeVar("T")


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        try:
            return await super().getaddrinfo(*args, **options)
        except RuntimeError:
            # Thread pools close once the main thread ends, and trials may still need cancelling then.
            return socket.getaddrinfo(*args, **options)


_loops: dict[int, _Loop] = {}


def _loop() -> _Loop:
    # By process id, because a fork has the parent's loop but not its thread.
    if os.getpid() not in _loops:
        loop = _Loop()
        if _loops.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=loop.run_forever, name="trialflow", daemon=True).start()
        else:
            loop.close()
    return _loops[os.getpid()]


def block_on(job: Job[T]) -> T:
    """When interrupted, it cancels the job and waits for its cleanup. A second interrupt ends that wait."""
    loop = _loop()
    ended: concurrent.futures.Future[asyncio.Task[T]] = concurrent.futures.Future()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(job))
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(start)
    try:
        task = ended.result()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        ended.result()
        raise
    return task.result()


def in_background(job: Job[T]) -> "concurrent.futures.Future[T]":
    return asyncio.run_coroutine_threadsafe(job, _loop())


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    async def take() -> T:
        return await anext(items)

    async def close() -> None:
        # After a second interrupt it is still cleaning up, and ends by itself.
        if not getattr(items, "ag_running", False):
            await items.aclose()

    loop = _loop()
    try:
        while True:
            yield block_on(take())
    except StopAsyncIteration:
        return
    finally:
        # Garbage collection can come here where waiting would never end: at exit, in a fork or on the loop.
        if not sys.is_finalizing() and _loops.get(os.getpid()) is loop:
            if threading.current_thread().name == "trialflow":
                asyncio.run_coroutine_threadsafe(close(), loop)
            else:
                block_on(close())


@atexit.register
def _cancel_the_rest() -> None:
    """An iterator that was left half read still has trials running."""

    async def cancel() -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    if os.getpid() in _loops:
        block_on(cancel())
