import inspect
import json
import os
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Mapping
from typing import Any

from ._errors import NotFoundError, TrialflowError
from ._gateway import CALL_PATIENCE_SEC, Gateway
from ._partial import AsyncPartialRollouts
from ._results import (
    Checkpoints,
    FinalStatus,
    GroupResult,
    Json,
    PendingGroup,
    PendingStatus,
    PendingTrial,
    TrialResult,
    checkpoints,
    group_result,
    group_state,
    trial_result,
    trial_state,
)
from ._resumable import ResumableGroup
from ._runs import Runs
from ._sandbox import AsyncSandbox
from ._settings import DEFAULT_CONNECT_TIMEOUT_SEC, read_address, read_backstop, seconds
from ._shaping import one_by_one, until_enough, with_rewards
from ._tasks import as_they_finish, in_order
from ._tokens import Tokens, tokens
from ._upload import upload_task

MAX_PAGE = 10_000
Shape = Callable[[TrialResult], float | Awaitable[float | None] | None]


class AsyncClient:
    """A trialflow gateway, for asyncio. It holds no connection between calls, so it needs no closing.

    Args:
        url: Else TRIALFLOW_URL, else http://127.0.0.1:11000.
        token: Else the URL's password, else TRIALFLOW_TOKEN.
        backstop: Seconds to wait for a result. Else AGENT_TRIAL_TIMEOUT, else 7200.
        connect_timeout: Seconds to keep trying an address that has never answered.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        backstop: float | None = None,
        connect_timeout: float = DEFAULT_CONNECT_TIMEOUT_SEC,
    ) -> None:
        self._gateway = Gateway(*read_address(url, token), seconds("connect_timeout", connect_timeout))
        self._backstop = read_backstop(backstop)
        self._trials = Runs(self._gateway, "trial", self._backstop)
        self._groups = Runs(self._gateway, "group", self._backstop)

    def __repr__(self) -> str:
        return f"AsyncClient({self._gateway.url!r}, backstop={self._backstop:g})"

    async def run(self, request: Json, *, id: str | None = None) -> TrialResult:
        """Runs a trial to its end. Cancelling the task, or reaching the backstop, cancels the trial."""
        return trial_result(await self._trials.run(request, id))

    async def run_group(self, request: Json, n: int | None = None, *, id: str | None = None) -> GroupResult:
        """Runs n samples of one task, as `run` does one. `n` may be in the request instead."""
        return group_result(await self._groups.run(_sized(request, n), id))

    async def fork(
        self,
        trial: str,
        turn: int,
        *,
        train_prefix: bool = False,
        allow_inexact: bool = False,
        id: str | None = None,
        **fields: Any,
    ) -> TrialResult:
        """Runs a trial that inherits the turns before `turn`. What `fields` leave out is the parent's."""
        return await self.run(_forked(fields, trial, turn, train_prefix, allow_inexact), id=id)

    async def fork_group(
        self,
        trial: str,
        turn: int,
        n: int,
        *,
        train_prefix: bool = False,
        allow_inexact: bool = False,
        id: str | None = None,
        **fields: Any,
    ) -> GroupResult:
        """Runs n such forks. The group's `value` is that of the state at `turn`."""
        return await self.run_group(_forked(fields, trial, turn, train_prefix, allow_inexact), n, id=id)

    def as_completed(self, requests: Iterable[Json]) -> AsyncGenerator[tuple[int, TrialResult], None]:
        """Runs all at once, and yields (index of the request, result) as each ends.

        An error, or leaving early, cancels the rest. Wrap it in `contextlib.aclosing` to wait for that.
        """
        return as_they_finish(self.run(request) for request in requests)

    def groups_as_completed(
        self, requests: Iterable[Json], n: int | None = None
    ) -> AsyncGenerator[tuple[int, GroupResult], None]:
        """`as_completed`, with a group for each request."""
        return as_they_finish(self.run_group(request, n) for request in requests)

    def groups_with_variance(
        self,
        requests: Iterable[Json] | AsyncIterable[Json],
        n: int | None = None,
        *,
        count: int,
        at_once: int | None = None,
        shape: Shape | None = None,
    ) -> AsyncGenerator[tuple[int, GroupResult], None]:
        """Yields (index of the request, group) until `count` have variance, and cancels the rest.

        Args:
            requests: Read as they are needed, so there may be no end to them. If there is, it yields fewer.
            at_once: How many groups to keep running. The default is `count`, and more oversamples.
            shape: As for `shaped`. Variance is then that of the shaped rewards.
        """
        at_once = count if at_once is None else at_once
        if min(count, at_once) < 1:
            raise ValueError(f"count and at_once must be at least 1, not {count!r} and {at_once!r}.")

        async def run(request: Json) -> GroupResult:
            group = await self.run_group(request, n)
            return await self.shaped(group, shape) if shape else group

        return until_enough(one_by_one(requests), run, count, at_once)

    def partial_rollouts(
        self,
        requests: Iterable[Json] | AsyncIterable[Json],
        n: int | None = None,
        *,
        at_once: int | None = None,
        shape: Shape | None = None,
        max_steps: int | None = None,
    ) -> AsyncPartialRollouts:
        """`groups_with_variance` for a whole job: each `step` continues the stragglers of the one before.

        Args:
            max_steps: A group is dropped once it has been in this many steps. It bounds how old tokens get.
        """
        return AsyncPartialRollouts(
            requests,
            lambda request: ResumableGroup(self._gateway, self._trials, _sized(request, n)),
            (lambda group: self.shaped(group, shape)) if shape else None,
            at_once,
            max_steps,
        )

    async def shaped(self, group: GroupResult, shape: Shape) -> GroupResult:
        """The group with the rewards that `shape` gives its members' results, and the advantages of those.

        It sees only the members in the baseline, so never one that failed. None leaves a member out.
        """
        rewards = []
        for result in await self.member_results(group):
            reward = shape(result)
            rewards.append(await reward if inspect.isawaitable(reward) else reward)
        return with_rewards(group, rewards)

    def sandbox(
        self, task: str | os.PathLike[str] | Json, *, id: str | None = None, **fields: Any
    ) -> AsyncSandbox:
        """A trial whose loop is yours, for `async with`. Give a request, or a task and other fields."""
        request = task if isinstance(task, Mapping) else {"task": task}
        return AsyncSandbox(self._gateway, self._trials, {**request, **fields}, id)

    def join(self, id: str) -> AsyncSandbox:
        """The sandbox of an external agent that was submitted already, such as a group's member."""
        return AsyncSandbox(self._gateway, self._trials, None, id)

    async def upload_task(self, folder: str | os.PathLike[str]) -> str:
        """Gives a name for requests. A request whose task is a `Path` does this by itself."""
        return await upload_task(self._gateway, folder)

    async def submit(self, request: Json, *, id: str | None = None) -> str:
        """Starts a trial and returns its id. The same id and request again are the same trial."""
        return str((await self._trials.submit(request, id))["id"])

    async def get(self, id: str) -> TrialResult | PendingTrial:
        return trial_state(await self._trials.get(id))

    async def wait(self, id: str, *, timeout: float | None = None) -> TrialResult:
        """Raises TimeoutError after `timeout` seconds, or the backstop. It never cancels the trial."""
        return trial_result(await self._trials.wait(id, timeout))

    async def cancel(self, id: str) -> TrialResult | PendingTrial:
        """Asks the trial to stop. It is pending until it has cleaned up."""
        return trial_state(await self._trials.cancel(id))

    async def submit_group(self, request: Json, n: int | None = None, *, id: str | None = None) -> str:
        return str((await self._groups.submit(_sized(request, n), id))["id"])

    async def get_group(self, id: str) -> GroupResult | PendingGroup:
        return group_state(await self._groups.get(id))

    async def wait_group(self, id: str, *, timeout: float | None = None) -> GroupResult:
        return group_result(await self._groups.wait(id, timeout))

    async def cancel_group(self, id: str) -> GroupResult | PendingGroup:
        return group_state(await self._groups.cancel(id))

    async def member_results(self, group: GroupResult) -> list[TrialResult]:
        """The full results of the members in the baseline, in the order of `group.trial_ids`."""
        return await in_order(map(self.wait, group.trial_ids))

    async def list_trials(
        self,
        labels: Mapping[str, str] | None = None,
        *,
        status: FinalStatus | PendingStatus | None = None,
        limit: int | None = None,
        task: str | None = None,
    ) -> list[TrialResult | PendingTrial]:
        """The trials that have all these labels: unfinished ones first, then newest first."""
        narrowed = {"status": status, "task": task}
        query = {"label": _terms(labels or {})} | {key: value for key, value in narrowed.items() if value}
        # By id, because pages shift as trials start and end.
        found: dict[str, Json] = {}
        offset = 0
        while offset is not None and (limit is None or len(found) < limit):
            size = MAX_PAGE if limit is None else min(limit - len(found), MAX_PAGE)
            params = {**query, "limit": size, "offset": offset}
            page = await self._gateway.json("GET", "/v1/trials", params=params)
            found.update((trial["id"], trial) for trial in page["trials"])
            offset = page["next_offset"]
        return [trial_state(trial) for trial in found.values()]

    async def cancel_labelled(self, labels: Mapping[str, str]) -> list[str]:
        """Cancels whatever is unfinished and has all these labels, and returns the ids."""
        reply = await self._gateway.json("DELETE", "/v1/trials", params={"label": _terms(labels)})
        return list(reply["ids"])

    async def trajectory(self, id: str) -> dict[str, Any]:
        """The messages, replies, commands and snapshots of a trial so far, in its "entries"."""
        return await self._gateway.json("GET", f"{self._trials.path(id)}/trajectory")

    async def request(self, id: str) -> dict[str, Any]:
        """What was asked, less secrets, with the model, the tools and trialflow's version."""
        return await self._gateway.json("GET", f"{self._trials.path(id)}/request")

    async def checkpoints(self, id: str) -> Checkpoints:
        """The turns that a trial can be forked at, so far."""
        return checkpoints(await self._gateway.json("GET", f"{self._trials.path(id)}/checkpoints"))

    async def verifier_output(self, id: str) -> str:
        """What a finished trial's verifier printed."""
        return (await self._gateway.call("GET", f"{self._trials.path(id)}/verifier")).text

    async def patch(self, id: str) -> bytes:
        """What a finished trial changed, for `git apply`."""
        return (await self._gateway.call("GET", f"{self._trials.path(id)}/patch")).content

    async def tokens(self, id: str) -> Tokens:
        """The main sequence of a finished trial whose policy was token-in, token-out."""
        return await _with_routing(
            self._gateway, await self._gateway.json("GET", f"{self._trials.path(id)}/tokens")
        )

    async def sequences(self, id: str) -> list[Tokens]:
        """All its sequences, in the order they began. Only a program makes more than one."""
        try:
            data = await self._gateway.json("GET", f"{self._trials.path(id)}/sequences")
        except NotFoundError:
            # An older gateway has no such route. If it is the tokens that are missing, this says so.
            return [await self.tokens(id)]
        return [await _with_routing(self._gateway, each) for each in data["sequences"]]

    async def pause(self, labels: Mapping[str, str] | None = None, *, wait: float | None = None) -> None:
        """Holds the trials that have all these labels, or all trials, before their next model call.

        With `wait` it returns once the calls under way have ended, and raises TimeoutError after that many
        seconds. The pause holds in either case.
        """
        hold, params = wait or 0, {} if wait is None else {"wait": wait}
        reply = await self._gateway.call(
            "POST",
            "/v1/pause",
            params=params,
            body=_selector(labels),
            hold=hold,
            patience=CALL_PATIENCE_SEC + hold,
        )
        calls = reply.json().get("calls_under_way")
        if wait is not None and calls is None:
            raise TrialflowError("The pause holds, but this gateway cannot wait for calls. Upgrade it.")
        if calls:
            raise TimeoutError(f"The pause holds, but {calls} calls are still under way after {wait:g} s.")

    async def resume(self, labels: Mapping[str, str] | None = None) -> list[dict[str, str]]:
        """Ends the pauses that name these labels, or every pause. Gives those that still hold."""
        return list((await self._gateway.call("POST", "/v1/resume", body=_selector(labels))).json()["paused"])


async def _with_routing(gateway: Gateway, data: Json) -> Tokens:
    if not data.get("routed_experts"):
        return tokens(data, None)
    return tokens(data, (await gateway.call("GET", data["routed_experts"]["url"])).content)


def _sized(request: Json, n: int | None) -> Json:
    return request if n is None else {**request, "n": n}


def _forked(fields: Json, trial: str, turn: int, train_prefix: bool, allow_inexact: bool) -> Json:
    # Only those that are set, so that it is the same request as one written out by hand.
    options = {"train_prefix": train_prefix, "allow_inexact": allow_inexact}
    return {**fields, "fork_of": {"trial": trial, "turn": turn} | {k: v for k, v in options.items() if v}}


def _selector(labels: Mapping[str, str] | None) -> bytes:
    return json.dumps({"labels": dict(labels)} if labels else {}).encode()


def _terms(labels: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in labels.items()]
