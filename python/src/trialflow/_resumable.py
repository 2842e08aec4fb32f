"""A group that can be stopped and run again. Its members are plain trials, since each goes on by itself."""

import asyncio
import contextlib
import uuid
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from ._errors import BackstopError, InvalidRequestError, NotFoundError, TrialflowError
from ._gateway import Gateway, log
from ._requests import merged
from ._results import GroupResult, Json, group_result, is_final
from ._runs import CANCEL_PATIENCE_SEC, Runs
from ._shaping import with_rewards
from ._tasks import despite_cancellation, discard

SIZING = ("n", "on_failure", "max_refills", "oversample")
MAX_GROUP_SIZE = 256


@dataclass
class _Member:
    index: int
    id: str | None = None
    """Its trial, once that may have been submitted."""
    tries: int = 0
    is_stopped: bool = False
    """This client cancelled that trial, so its abort is not the member's end."""
    fork_of: Json | None = None
    task: str | None = None
    """Set if the task's name has come to mean other content than the group's."""
    result: Json | None = None

    def reset(self, fork_of: Json | None) -> None:
        self.id, self.is_stopped, self.fork_of = None, False, fork_of


def _whole(request: Json, key: str, least: int, default: int | None) -> int:
    value = request.get(key, default)
    if value not in range(least, MAX_GROUP_SIZE + 1):
        raise ValueError(f"{key} must be a whole number from {least} to {MAX_GROUP_SIZE}, not {value!r}.")
    return int(value)


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class ResumableGroup:
    def __init__(self, gateway: Gateway, trials: Runs, request: Json) -> None:
        if "fork_of" in request:
            raise ValueError(
                "Partial rollouts take no fork_of: a continued fork would train on its parent's turns too."
            )
        on_failure = request.get("on_failure", "refill")
        if on_failure not in ("refill", "shrink"):
            raise ValueError(f'on_failure must be "refill" or "shrink", not {on_failure!r}.')
        self._gateway = gateway
        self._trials = trials
        self._id = str(uuid.uuid4())
        self._submitted_at = _now()
        self._n = _whole(request, "n", 1, None)
        self._refills = _whole(request, "max_refills", 0, self._n) if on_failure == "refill" else 0
        self._members = [_Member(index) for index in range(self._n + _whole(request, "oversample", 0, 0))]
        self._task_sha256: str | None = None
        self._request: Json = {"checkpoints": {}} | {k: v for k, v in request.items() if k not in SIZING}

    async def run(self, fields: Json) -> GroupResult:
        """Goes on to the end, with `fields` laid over the request. Cancelling it keeps what can go on."""
        request = merged(self._request, fields)
        playing: dict[int, asyncio.Task[None]] = {}
        try:
            while len(self._scored) < self._n and self._unfinished:
                for member in self._unfinished:
                    if member.index not in playing:
                        playing[member.index] = asyncio.create_task(self._play(member, request))
                await asyncio.wait(playing.values(), return_when=asyncio.FIRST_COMPLETED)
                for index in [index for index, task in playing.items() if task.done()]:
                    playing.pop(index).result()
        except GeneratorExit:
            raise
        except BaseException as error:
            is_kept = isinstance(error, asyncio.CancelledError)
            await despite_cancellation(lambda: self._stop(playing, spare_ended=is_kept))
            raise
        await despite_cancellation(lambda: self._stop(playing, spare_ended=False))
        return self._result(request)

    async def give_up(self) -> None:
        """Cancels the members that were left to be verified."""
        await self._stop({}, spare_ended=False)

    @property
    def _scored(self) -> list[Json]:
        return [m.result for m in self._members if m.result and m.result["status"] == "scored"]

    @property
    def _unfinished(self) -> list[_Member]:
        return [member for member in self._members if member.result is None]

    async def _play(self, member: _Member, request: Json) -> None:
        while member.result is None:
            id = member.id or await self._submit(member, request)
            try:
                result = await self._trials.wait(id, self._trials.backstop_of(request))
                if result["status"] == "aborted" and member.is_stopped:
                    member.reset(await self._last_exact(id) or member.fork_of)
                else:
                    self._settle(member, result)
            except NotFoundError:
                # It was deleted, or the cancel overtook its submission.
                member.reset(member.fork_of)
            except TimeoutError as error:
                raise BackstopError(f"{error} Its group is cancelled.") from error.__cause__

    async def _submit(self, member: _Member, request: Json) -> str:
        member.id = id = f"{self._id}.{member.index}.{member.tries}"
        member.tries += 1
        try:
            await self._trials.submit(_sample(request, member), id)
        except asyncio.CancelledError:
            member.is_stopped = True
            raise
        except InvalidRequestError as error:
            member.id = None
            if member.fork_of is None:
                raise
            log.warning('"%s" cannot be continued, and begins anew: %s', member.fork_of["trial"], error)
            member.reset(None)
            return await self._submit(member, request)
        return id

    async def _last_exact(self, id: str) -> Json | None:
        turn = (await self._gateway.json("GET", f"{self._trials.path(id)}/checkpoints"))["resume_turn"]
        return {"trial": id, "turn": turn, "train_prefix": True} if turn else None

    def _settle(self, member: _Member, result: Json) -> None:
        if result["status"] == "scored":
            self._task_sha256 = self._task_sha256 or result.get("task_sha256")
            # The task was edited between two steps, and rewards on different tasks make no baseline.
            if result.get("task_sha256") != self._task_sha256 and member.task is None:
                member.task = f"sha256:{self._task_sha256}"
                return member.reset(None)
        member.result = result
        if result["status"] != "failed" or len(self._scored) + len(self._unfinished) >= self._n:
            return None
        # A broken task would fail again, but a fork may have failed only for being one.
        if self._refills > 0 and (result["error"]["kind"] != "task" or member.fork_of):
            self._refills -= 1
            self._members.append(_Member(len(self._members)))
        return None

    async def _stop(self, playing: dict[int, asyncio.Task[None]], *, spare_ended: bool) -> None:
        for task in playing.values():
            discard(task)
        if playing:
            await asyncio.wait(playing.values())

        async def stop(member: _Member) -> None:
            if member.id and not member.is_stopped and not (spare_ended and await self._has_ended(member.id)):
                await self._trials.abandon(member.id)
                member.is_stopped = True

        await asyncio.gather(*map(stop, self._unfinished))

    async def _has_ended(self, id: str) -> bool:
        """Whether the agent has. Verifying needs no engine, and a fork would sample the last turn again."""
        path, patience = self._trials.path(id), CANCEL_PATIENCE_SEC
        with contextlib.suppress(TrialflowError):
            state = await self._gateway.json("GET", path, patience=patience)
            if is_final(state) or (state.get("progress") or {}).get("doing") == "verifying":
                return True
            return bool((await self._gateway.json("GET", f"{path}/checkpoints", patience=patience))["end"])
        return False

    def _result(self, request: Json) -> GroupResult:
        ended = [member.result for member in self._members if member.result]
        counted = self._scored[: self._n]
        all_aborted = all(result["status"] == "aborted" for result in ended)
        keys = ("id", "status", "stop_reason", "reward", "error")
        group = {
            "id": self._id,
            "task": ended[0]["task"],
            "task_sha256": self._task_sha256,
            "labels": {key: str(value) for key, value in request.get("labels", {}).items()},
            "status": "scored" if counted else "aborted" if all_aborted else "failed",
            "trial_ids": [result["id"] for result in counted],
            "rewards": [],
            "advantages": [],
            "members": [{key: result[key] for key in keys} for result in ended],
            "submitted_at": self._submitted_at,
            "finished_at": _now(),
        }
        return with_rewards(group_result(group), [result["reward"] for result in counted])


def _sample(request: Json, member: _Member) -> Json:
    """The whole request, for a fork too: a fork inherits no credit, labels, checkpoints or secrets."""
    own: dict[str, Any] = {"task": member.task} if member.task else {}
    # As in the gateway's groups: a shared seed would repeat one sample, and a shared key one choice of block.
    seed = ((request.get("policy") or {}).get("sampling") or {}).get("seed")
    if seed is not None:
        own["policy"] = {"sampling": {"seed": seed + member.index}}
    if (key := (request.get("credit") or {}).get("key")) is not None:
        own["credit"] = {"key": f"{key}|{member.index}"}
    sample = merged(request, own)
    if member.fork_of:
        sample.pop("task", None)
        sample["fork_of"] = member.fork_of
    return sample
