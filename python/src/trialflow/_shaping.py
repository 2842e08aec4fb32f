"""What a training loop does with groups: change their rewards, and keep those that give a gradient."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from typing import Any, TypeVar

from ._baseline import group_advantages
from ._gateway import log
from ._results import GroupResult, Json, group_result
from ._tasks import Job, discard

T = TypeVar("T")


def with_rewards(group: GroupResult, rewards: Sequence[float | None]) -> GroupResult:
    """`rewards` are in the order of `trial_ids`. None takes a member out of the baseline."""
    kept = {id: float(new) for id, new in zip(group.trial_ids, rewards, strict=True) if new is not None}
    for id, reward in kept.items():
        if not math.isfinite(reward):
            raise ValueError(
                f'The shaped reward of "{id}" is {reward}. Give a finite number, or None to leave it out.'
            )
    values = list(kept.values())
    advantages = dict(zip(kept, group_advantages(values, [0] * len(values)).tolist(), strict=True))
    members = [
        {
            **member,
            "reward": kept.get(member["id"], member["reward"]),
            "advantage": advantages.get(member["id"]),
        }
        for member in group.raw["members"]
    ]
    baseline: dict[str, Any] = {
        "trial_ids": list(kept),
        "rewards": values,
        "advantages": list(advantages.values()),
    }
    if group.fork_of:
        baseline["value"] = sum(values) / len(values) if values else None
    return group_result({**group.raw, **baseline, "members": members, "has_variance": len(set(values)) > 1})


async def one_by_one(requests: Iterable[Json] | AsyncIterable[Json]) -> AsyncIterator[Json]:
    if isinstance(requests, AsyncIterable):
        async for request in requests:
            yield request
    else:
        for request in requests:
            yield request


async def until_enough(
    requests: AsyncIterator[T], run: Callable[[T], Job[GroupResult]], count: int, at_once: int
) -> AsyncGenerator[tuple[int, GroupResult], None]:
    running: dict[asyncio.Task[GroupResult], int] = {}
    started = 0

    async def cancel_the_rest() -> None:
        for task in running:
            discard(task)
        if running:
            await asyncio.wait(running)

    try:
        while count > 0:
            # Groups that have ended may be enough, so they come before new ones.
            while len(running) < at_once and not any(task.done() for task in running):
                if (request := await anext(requests, None)) is None:
                    break
                running[asyncio.create_task(run(request))] = started
                started += 1
            if not running:
                return
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            task = min(done, key=running.__getitem__)
            index, group = running.pop(task), task.result()
            errors = [member.error for member in group.members if member.error]
            # With an engine that is down, the stream would otherwise spin in silence.
            if errors and not group.trial_ids:
                log.warning("Passing over the group %s, which has no reward: %s", group.id, errors[0].message)
            if group.has_variance:
                count -= 1
                # Now, since the caller may train on the last group before it asks for another.
                if count == 0:
                    await cancel_the_rest()
                yield index, group
    finally:
        await cancel_the_rest()
