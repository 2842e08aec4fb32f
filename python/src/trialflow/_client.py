import asyncio
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from ._async_client import AsyncClient, Shape
from ._background import block_on, iterate
from ._blocking_sandbox import Sandbox
from ._partial import PartialRollouts
from ._results import (
    Checkpoints,
    FinalStatus,
    GroupResult,
    Json,
    PendingGroup,
    PendingStatus,
    PendingTrial,
    TrialResult,
)
from ._settings import DEFAULT_CONNECT_TIMEOUT_SEC
from ._shaping import with_rewards
from ._tokens import Tokens


class _Drawn:
    """The caller's code may use the client, which would never answer on its own thread."""

    def __init__(self, requests: Iterable[Json]) -> None:
        self._source = iter(requests)

    def __aiter__(self) -> "_Drawn":
        return self

    async def __anext__(self) -> Json:
        if (request := await asyncio.to_thread(next, self._source, None)) is None:
            raise StopAsyncIteration
        return request


def _aside(shape: Callable[[TrialResult], float | None] | None) -> Shape | None:
    """On another thread, as for `_Drawn`."""
    return (lambda result: asyncio.to_thread(shape, result)) if shape else None


class Client:
    """The blocking form of `AsyncClient`, with the same arguments and methods. Threads may share one."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        backstop: float | None = None,
        connect_timeout: float = DEFAULT_CONNECT_TIMEOUT_SEC,
    ) -> None:
        self._async = AsyncClient(url, token=token, backstop=backstop, connect_timeout=connect_timeout)

    def __repr__(self) -> str:
        return repr(self._async).removeprefix("Async")

    def run(self, request: Json, *, id: str | None = None) -> TrialResult:
        """Runs a trial to its end. KeyboardInterrupt, or reaching the backstop, cancels the trial."""
        return block_on(self._async.run(request, id=id))

    def run_group(self, request: Json, n: int | None = None, *, id: str | None = None) -> GroupResult:
        """Runs n samples of one task, as `run` does one. `n` may be in the request instead."""
        return block_on(self._async.run_group(request, n, id=id))

    def fork(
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
        return block_on(
            self._async.fork(
                trial, turn, train_prefix=train_prefix, allow_inexact=allow_inexact, id=id, **fields
            )
        )

    def fork_group(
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
        return block_on(
            self._async.fork_group(
                trial, turn, n, train_prefix=train_prefix, allow_inexact=allow_inexact, id=id, **fields
            )
        )

    def as_completed(self, requests: Iterable[Json]) -> Generator[tuple[int, TrialResult], None, None]:
        """Runs all at once, and yields (index of the request, result). Leaving early cancels the rest."""
        # A lazy iterable is the caller's code, so it runs on the caller's thread.
        return iterate(self._async.as_completed(list(requests)))

    def groups_as_completed(
        self, requests: Iterable[Json], n: int | None = None
    ) -> Generator[tuple[int, GroupResult], None, None]:
        """`as_completed`, with a group for each request."""
        return iterate(self._async.groups_as_completed(list(requests), n))

    def groups_with_variance(
        self,
        requests: Iterable[Json],
        n: int | None = None,
        *,
        count: int,
        at_once: int | None = None,
        shape: Callable[[TrialResult], float | None] | None = None,
    ) -> Generator[tuple[int, GroupResult], None, None]:
        """Yields (index of the request, group) until `count` have variance, and cancels the rest."""
        return iterate(
            self._async.groups_with_variance(
                _Drawn(requests), n, count=count, at_once=at_once, shape=_aside(shape)
            )
        )

    def partial_rollouts(
        self,
        requests: Iterable[Json],
        n: int | None = None,
        *,
        at_once: int | None = None,
        shape: Callable[[TrialResult], float | None] | None = None,
        max_steps: int | None = None,
    ) -> PartialRollouts:
        """`groups_with_variance` for a whole job: each `step` continues the stragglers of the one before."""
        return PartialRollouts(
            self._async.partial_rollouts(
                _Drawn(requests), n, at_once=at_once, shape=_aside(shape), max_steps=max_steps
            )
        )

    def shaped(self, group: GroupResult, shape: Callable[[TrialResult], float | None]) -> GroupResult:
        """The group with the rewards that `shape` gives its members' results, and the advantages of those."""
        return with_rewards(group, [shape(result) for result in self.member_results(group)])

    def sandbox(
        self, task: str | os.PathLike[str] | Json, *, id: str | None = None, **fields: Any
    ) -> Sandbox:
        """A trial whose loop is yours, for `with`. Give a request, or a task and other fields."""
        return Sandbox(self._async.sandbox(task, id=id, **fields))

    def join(self, id: str) -> Sandbox:
        """The sandbox of an external agent that was submitted already, such as a group's member."""
        return Sandbox(self._async.join(id))

    def upload_task(self, folder: str | os.PathLike[str]) -> str:
        """Gives a name for requests. A request whose task is a `Path` does this by itself."""
        return block_on(self._async.upload_task(folder))

    def submit(self, request: Json, *, id: str | None = None) -> str:
        """Starts a trial and returns its id. The same id and request again are the same trial."""
        return block_on(self._async.submit(request, id=id))

    def get(self, id: str) -> TrialResult | PendingTrial:
        return block_on(self._async.get(id))

    def wait(self, id: str, *, timeout: float | None = None) -> TrialResult:
        """Raises TimeoutError after `timeout` seconds, or the backstop. It never cancels the trial."""
        return block_on(self._async.wait(id, timeout=timeout))

    def cancel(self, id: str) -> TrialResult | PendingTrial:
        """Asks the trial to stop. It is pending until it has cleaned up."""
        return block_on(self._async.cancel(id))

    def submit_group(self, request: Json, n: int | None = None, *, id: str | None = None) -> str:
        return block_on(self._async.submit_group(request, n, id=id))

    def get_group(self, id: str) -> GroupResult | PendingGroup:
        return block_on(self._async.get_group(id))

    def wait_group(self, id: str, *, timeout: float | None = None) -> GroupResult:
        return block_on(self._async.wait_group(id, timeout=timeout))

    def cancel_group(self, id: str) -> GroupResult | PendingGroup:
        return block_on(self._async.cancel_group(id))

    def member_results(self, group: GroupResult) -> list[TrialResult]:
        """The full results of the members in the baseline, in the order of `group.trial_ids`."""
        return block_on(self._async.member_results(group))

    def list_trials(
        self,
        labels: Mapping[str, str] | None = None,
        *,
        status: FinalStatus | PendingStatus | None = None,
        limit: int | None = None,
        task: str | None = None,
    ) -> list[TrialResult | PendingTrial]:
        """The trials that have all these labels: unfinished ones first, then newest first."""
        return block_on(self._async.list_trials(labels, status=status, limit=limit, task=task))

    def cancel_labelled(self, labels: Mapping[str, str]) -> list[str]:
        """Cancels whatever is unfinished and has all these labels, and returns the ids."""
        return block_on(self._async.cancel_labelled(labels))

    def trajectory(self, id: str) -> dict[str, Any]:
        """The messages, replies, commands and snapshots of a trial so far, in its "entries"."""
        return block_on(self._async.trajectory(id))

    def request(self, id: str) -> dict[str, Any]:
        """What was asked, less secrets, with the model, the tools and trialflow's version."""
        return block_on(self._async.request(id))

    def checkpoints(self, id: str) -> Checkpoints:
        """The turns that a trial can be forked at, so far."""
        return block_on(self._async.checkpoints(id))

    def verifier_output(self, id: str) -> str:
        """What a finished trial's verifier printed."""
        return block_on(self._async.verifier_output(id))

    def patch(self, id: str) -> bytes:
        """What a finished trial changed, for `git apply`."""
        return block_on(self._async.patch(id))

    def tokens(self, id: str) -> Tokens:
        """The main sequence of a finished trial whose policy was token-in, token-out."""
        return block_on(self._async.tokens(id))

    def sequences(self, id: str) -> list[Tokens]:
        """All its sequences, in the order they began. Only a program makes more than one."""
        return block_on(self._async.sequences(id))

    def pause(self, labels: Mapping[str, str] | None = None, *, wait: float | None = None) -> None:
        """Holds the trials that have all these labels, or all trials, before their next model call.

        With `wait` it returns once the calls under way have ended, and raises TimeoutError after that many
        seconds. The pause holds in either case.
        """
        block_on(self._async.pause(labels, wait=wait))

    def resume(self, labels: Mapping[str, str] | None = None) -> list[dict[str, str]]:
        """Ends the pauses that name these labels, or every pause. Gives those that still hold."""
        return block_on(self._async.resume(labels))
