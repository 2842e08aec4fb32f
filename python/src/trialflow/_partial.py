"""A stream of groups in which one step's stragglers go on in the next."""

import asyncio
import contextlib
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
)
from dataclasses import dataclass
from typing import Any

from ._background import iterate
from ._results import GroupResult, Json
from ._resumable import SIZING, ResumableGroup
from ._shaping import until_enough


@dataclass
class _Open:
    index: int
    group: ResumableGroup
    steps: int = 0
    result: GroupResult | None = None
    """Set if it ended when its step had enough already."""


class AsyncPartialRollouts:
    """See `AsyncClient.partial_rollouts`. Nothing samples between steps, so it needs no closing."""

    def __init__(
        self,
        requests: Iterable[Json] | AsyncIterable[Json],
        begin: Callable[[Json], ResumableGroup],
        shape: Callable[[GroupResult], Awaitable[GroupResult]] | None,
        at_once: int | None,
        max_steps: int | None,
    ) -> None:
        for name, value in {"at_once": at_once, "max_steps": max_steps}.items():
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value!r}.")
        self._requests = aiter(requests) if isinstance(requests, AsyncIterable) else iter(requests)
        self._begin = begin
        self._shape = shape
        self._at_once = at_once
        self._max_steps = max_steps
        self._drawn = 0
        self._open: dict[int, _Open] = {}
        self._is_in_step = False

    @property
    def unfinished(self) -> tuple[int, ...]:
        """The indices of the requests whose groups have begun, and were neither yielded nor passed over."""
        return tuple(self._open)

    def step(self, count: int, **fields: Any) -> AsyncGenerator[tuple[int, GroupResult], None]:
        """Yields (index of the request, group) until `count` have variance, and stops the rest.

        Groups that earlier steps stopped go on first. `fields`, such as `policy` and `labels`, are laid over
        the request of every trial that this step starts or continues.
        """
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count!r}.")
        if fixed := [key for key in (*SIZING, "task", "fork_of") if key in fields]:
            raise ValueError(f"A step cannot set {fixed[0]}, which a group keeps from one step to the next.")
        return self._step(count, fields)

    async def _step(self, count: int, fields: Json) -> AsyncGenerator[tuple[int, GroupResult], None]:
        if self._is_in_step:
            raise RuntimeError("The step before is still under way. Read it to its end, or close it.")
        self._is_in_step = True
        started: list[_Open] = []

        async def due() -> AsyncIterator[_Open]:
            waiting = list(self._open.values())
            while each := waiting.pop(0) if waiting else await self._draw():
                each.steps += 1
                started.append(each)
                yield each

        stream = until_enough(due(), lambda each: self._run(each, fields), count, self._at_once or count)
        last = None
        try:
            async with contextlib.aclosing(stream):
                async for place, group in stream:
                    index = self._open.pop(started[place].index).index
                    if (count := count - 1) == 0:
                        last = index, group
                    else:
                        yield index, group
        finally:
            self._is_in_step = False
            await self._drop_stale()
        # Once the step is over, since a caller that counts for itself never asks for more.
        if last:
            yield last

    async def _draw(self) -> _Open | None:
        source = self._requests
        request = await anext(source, None) if isinstance(source, AsyncIterator) else next(source, None)
        if request is None:
            return None
        index, self._drawn = self._drawn, self._drawn + 1
        self._open[index] = _Open(index, self._begin(request))
        return self._open[index]

    async def _run(self, each: _Open, fields: Json) -> GroupResult:
        try:
            if each.result is None:
                group = await each.group.run(fields)
                each.result = await self._shape(group) if self._shape else group
        except Exception:
            # Kept, it would end every later step in the same way.
            del self._open[each.index]
            raise
        if not each.result.has_variance:
            del self._open[each.index]
        return each.result

    async def _drop_stale(self) -> None:
        stale = [index for index, each in self._open.items() if each.steps == self._max_steps]
        await asyncio.gather(*(self._open.pop(index).group.give_up() for index in stale))


class PartialRollouts:
    """The blocking form of `AsyncPartialRollouts`."""

    def __init__(self, rollouts: AsyncPartialRollouts) -> None:
        self._async = rollouts

    @property
    def unfinished(self) -> tuple[int, ...]:
        """The indices of the requests whose groups have begun, and were neither yielded nor passed over."""
        return self._async.unfinished

    def step(self, count: int, **fields: Any) -> Generator[tuple[int, GroupResult], None, None]:
        """Yields (index of the request, group) until `count` have variance, and stops the rest."""
        return iterate(self._async.step(count, **fields))
