"""What the gateway answers. Fields that this version does not know are kept in `raw`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

FinalStatus = Literal["scored", "failed", "aborted"]
PendingStatus = Literal["queued", "running"]
Json = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class _Record:
    raw: Json = field(repr=False)
    """The JSON object as it came."""


@dataclass(frozen=True)
class Failure(_Record):
    kind: str
    """task, sandbox, policy_server, verifier, deadline or host_lost. A newer gateway may have others."""
    message: str


@dataclass(frozen=True)
class Usage(_Record):
    commands: int
    prompt_tokens: int | None
    completion_tokens: int | None
    oom_kills: int


@dataclass(frozen=True)
class ToolReward(_Record):
    turn: int
    tool: str
    reward: float


@dataclass(frozen=True)
class TaskStep(_Record):
    name: str
    stop_reason: str | None
    rewards: Mapping[str, float] | None
    not_run: str | None
    """Why the step could not begin."""


@dataclass(frozen=True)
class WeightVersions(_Record):
    min: str
    max: str


@dataclass(frozen=True)
class CreditBlock(_Record):
    idx: int
    start_step: int
    end_step: int
    paths: Sequence[str]
    reason: str
    delta: float | None
    """What the block was worth. None unless it was judged."""
    why: str | None


@dataclass(frozen=True)
class CreditScale(_Record):
    block_tokens: int
    scale: float
    capped: bool
    """The cap binds, so the arrays keep only the sign of the delta."""


@dataclass(frozen=True)
class ChangedTests(_Record):
    paths: Sequence[str]
    dropped: bool
    """They were left out of the graded patch."""


@dataclass(frozen=True)
class Credit(_Record):
    status: str
    """ok, no_eligible_block or unavailable. A newer gateway may have others."""
    why: str | None
    selected: int | None
    blocks: tuple[CreditBlock, ...]
    arrays: CreditScale | None


@dataclass(frozen=True)
class Program(_Record):
    release: str | None
    """The version of its package."""
    returncode: int | None
    """None unless it ended by itself."""
    sequences: int
    main_share: float
    """The main sequence's share of the sampled tokens."""
    rewritten_replies: int
    """Replies that it sent back changed. The policy saw them as they were sampled."""


@dataclass(frozen=True)
class ForkOf(_Record):
    trial: str
    turn: int
    """The turns before it are inherited."""
    train_prefix: bool
    """The inherited tokens have a mask of 1."""


@dataclass(frozen=True)
class CheckpointProblem(_Record):
    turn: int | None
    """From here on they failed or were inexact. None is the end."""
    why: str


@dataclass(frozen=True)
class Checkpoints(_Record):
    turns: tuple[int, ...]
    """Those that have one, inherited ones included. It comes before the turn."""
    exact: tuple[int, ...]
    """Those of them at which no process of the agent was alive."""
    resume_turn: int | None
    """The last exact turn of the task's latest step: where to continue the trial."""
    end: str | None
    """exact or inexact, for the sandbox as the agent left it. That one cannot be forked."""
    bytes: int
    """The files of the trial's own."""
    problems: tuple[CheckpointProblem, ...]


@dataclass(frozen=True)
class Move(_Record):
    cause: str
    from_host: str
    detail: str
    turn: int | None
    """Where the trial went on. None if the agent had ended."""
    dropped_turns: int
    """Turns that were sampled again."""


@dataclass(frozen=True)
class _Identity(_Record):
    id: str
    task: str
    labels: Mapping[str, str]
    submitted_at: str


@dataclass(frozen=True)
class Progress(_Record):
    doing: str
    """creating, sampling, retrying, paused, command or verifying."""
    turn: int
    since: str
    last_error: str | None
    """The cause of the latest retry."""
    command: str | None
    """The start of what is running."""


@dataclass(frozen=True)
class PendingTrial(_Identity):
    status: PendingStatus
    step: str | None
    turns: int
    group: str | None
    host: str | None
    reward: None
    progress: Progress | None = None
    """Once it has a host."""


@dataclass(frozen=True)
class TrialResult(_Identity):
    status: FinalStatus
    reward: float | None
    """None unless the trial is scored. Never train on None as 0."""
    rewards: Mapping[str, float] | None
    """The verdict, kept even when the trial failed later."""
    steps: tuple[TaskStep, ...]
    """For a task with steps: those that the trial came to."""
    stop_reason: str | None
    stop_detail: str | None
    verifier_timed_out: bool
    error: Failure | None
    turns: int
    usage: Usage | None
    tool_rewards: tuple[ToolReward, ...]
    """They never change the reward."""
    weight_versions: WeightVersions | None
    """Over the sampled tokens, where the engine says."""
    timings: Mapping[str, float]
    retries: Sequence[Json]
    credit: Credit | None
    test_changes: ChangedTests | None
    regrade_of: str | None
    group: str | None
    host: str | None
    finished_at: str
    # Last and with defaults, so that code which builds a result without them keeps working.
    task_sha256: str | None = None
    """The content of the task that was run."""
    verifier_broken: bool = False
    """The policy's work kept the verifier from reporting, so it scored 0. Train on it."""
    evidence: str | None = None
    """Why what went wrong was the policy's doing. A failure's is in its error."""
    login_shell: bool | None = None
    """Whether the policy's commands had a login shell's environment."""
    no_patch: str | None = None
    """Why the trial has no final patch."""
    patch_omits: Json | None = None
    """Under `paths`, the changed files that the final patch cannot hold."""
    program: Program | None = None
    """Where the agent was a program in the sandbox, or an external one that called the model's routes."""
    abort_reason: str | None = None
    """Set if trialflow aborted it, and no caller did."""
    fork_of: ForkOf | None = None
    checkpoints: Checkpoints | None = None
    moves: tuple[Move, ...] = ()
    """Each time that it went on in another slot."""


@dataclass(frozen=True)
class GroupMember(_Record):
    id: str
    status: FinalStatus
    stop_reason: str | None
    reward: float | None
    advantage: float | None
    """None for a member that is not in the baseline."""
    error: Failure | None


@dataclass(frozen=True)
class PendingGroup(_Identity):
    status: Literal["running"]
    unfinished_ids: tuple[str, ...]


@dataclass(frozen=True)
class GroupResult(_Identity):
    status: FinalStatus
    trial_ids: tuple[str, ...]
    """The members in the baseline: n of them, or fewer if the group shrank."""
    # Arrays have no truth value, and `raw` is compared anyway.
    rewards: NDArray[np.float64] = field(compare=False)
    """In the order of `trial_ids`."""
    advantages: NDArray[np.float64] = field(compare=False)
    """(reward - mean) / (standard deviation + 1e-6), in the order of `trial_ids`."""
    has_variance: bool
    """False when the group gives no gradient."""
    members: tuple[GroupMember, ...]
    """Every trial that was started, refills and stragglers included."""
    finished_at: str
    task_sha256: str | None = None
    """The content of the task that all members ran."""
    fork_of: ForkOf | None = None
    value: float | None = None
    """For forks: the mean reward, which is the value of that turn's state."""


R = TypeVar("R", bound=_Record)


def _build(cls: type[R], data: Json, **converted: Any) -> R:
    values: dict[str, Any] = {item.name: data.get(item.name) for item in fields(cls)}
    return cls(**values | converted | {"raw": data})


def _optional(cls: type[R], data: Json | None) -> R | None:
    return None if data is None else _build(cls, data)


def _reward(data: Json) -> float | None:
    return float(data["reward"]) if data["status"] == "scored" else None


def _credit(data: Json | None) -> Credit | None:
    if data is None:
        return None
    blocks = tuple(_build(CreditBlock, block) for block in data["blocks"])
    return _build(Credit, data, blocks=blocks, arrays=_optional(CreditScale, data.get("arrays")))


def _member(data: Json) -> GroupMember:
    return _build(GroupMember, data, reward=_reward(data), error=_optional(Failure, data.get("error")))


def _fork_of(data: Json | None) -> ForkOf | None:
    return None if data is None else _build(ForkOf, data, train_prefix=data.get("train_prefix", False))


def checkpoints(data: Json) -> Checkpoints:
    problems = tuple(_build(CheckpointProblem, item) for item in data["problems"])
    return _build(
        Checkpoints, data, turns=tuple(data["turns"]), exact=tuple(data["exact"]), problems=problems
    )


def is_final(data: Json) -> bool:
    return data["status"] not in ("queued", "running")


def trial_result(data: Json) -> TrialResult:
    return _build(
        TrialResult,
        data,
        reward=_reward(data),
        error=_optional(Failure, data.get("error")),
        verifier_broken=data.get("verifier_broken", False),
        usage=_optional(Usage, data.get("usage")),
        steps=tuple(_build(TaskStep, item) for item in data.get("steps", ())),
        tool_rewards=tuple(_build(ToolReward, item) for item in data.get("tool_rewards", ())),
        weight_versions=_optional(WeightVersions, data.get("weight_versions")),
        credit=_credit(data.get("credit")),
        test_changes=_optional(ChangedTests, data.get("test_changes")),
        program=_optional(Program, data.get("program")),
        fork_of=_fork_of(data.get("fork_of")),
        checkpoints=checkpoints(data["checkpoints"]) if data.get("checkpoints") else None,
        moves=tuple(_build(Move, item) for item in data.get("moves", ())),
    )


def group_result(data: Json) -> GroupResult:
    return _build(
        GroupResult,
        data,
        trial_ids=tuple(data["trial_ids"]),
        rewards=np.array(data["rewards"], dtype=np.float64),
        advantages=np.array(data["advantages"], dtype=np.float64),
        members=tuple(map(_member, data["members"])),
        fork_of=_fork_of(data.get("fork_of")),
        value=None if data.get("value") is None else float(data["value"]),
    )


def trial_state(data: Json) -> TrialResult | PendingTrial:
    if is_final(data):
        return trial_result(data)
    return _build(PendingTrial, data, progress=_optional(Progress, data.get("progress")))


def group_state(data: Json) -> GroupResult | PendingGroup:
    if is_final(data):
        return group_result(data)
    return _build(PendingGroup, data, unfinished_ids=tuple(member["id"] for member in data["members"]))
