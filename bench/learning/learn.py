"""One training run, with the advantage code of trialflow's adapters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from policy import Exam, Floats, Ints, Policy
from tasks import Task, generate

from trialflow._baseline import group_advantages
from trialflow._credit import CreditMode, EditCredit, credit_term

GROUP, GROUPS = 8, 2
"""A training step has this many trials of each of this many tasks."""
FORKS = 2
"""On each side of a turn."""
CAP = 2.0
TARGET = 0.9
POOL, HELD_OUT = 64, 64


@dataclass(frozen=True)
class Arm:
    rule: str | None = None
    """Of edit credit, if it is asked for."""
    mode: CreditMode = "localized"
    forks: bool = False
    on_utility: bool = False
    """The reward is credit's U, which shows the tests' partial progress with no further verification."""

    @property
    def has_lambda(self) -> bool:
        return self.forks or self.rule is not None


ARMS = {
    "GRPO": Arm(),
    "GRPO on U": Arm(on_utility=True),
    "broadcast, net": Arm("net", "broadcast"),
    "localized, strict": Arm("strict"),
    "localized, net": Arm("net"),
    "forks": Arm(forks=True),
}


@dataclass(frozen=True)
class Run:
    arm: str
    family: str
    turns: int
    world: int
    rate: float
    weight: float
    """Credit's lambda."""
    most_trials: int


@dataclass(frozen=True, eq=False)
class Played:
    id: str
    task: Task
    actions: Ints
    """One for each file. The turn that submits has no choice."""
    reward: float
    utility: float
    mask: Ints
    spans: Ints
    credit: EditCredit | None
    verifications: int


class Trials(Protocol):
    def group(self, task: Task, policy: Policy, seed: int, run: Run) -> list[Played]:
        """Member i is sampled with `seed` + i."""

    def value(self, trial: Played, turn: int, policy: Policy, seed: int) -> float:
        """The mean reward of forks before `turn`."""


@dataclass(frozen=True)
class Outcome:
    solved: tuple[float, ...]
    """After each step."""
    trials: int
    turns: int
    verifications: int
    """The last two count those of forks and counterfactuals too."""

    @property
    def reached(self) -> bool:
        return self.solved[-1] >= TARGET


def _with_fork_credit(
    trial: Played, trials: Trials, policy: Policy, run: Run, seed: int
) -> tuple[Played, int]:
    """Judges one turn, drawn by its surprisal, as most are routine. Also gives the turns that it samples."""
    surprisal = np.cumsum(1e-9 - np.log(policy.chances[np.array(trial.task.kinds), trial.actions]))
    turn = int(np.searchsorted(surprisal, np.random.default_rng(seed).random() * surprisal[-1]))
    # The same seeds on both sides, so that the later turns' luck cancels.
    delta = trials.value(trial, turn + 1, policy, seed) - trials.value(trial, turn, policy, seed)
    start, end = trial.spans[turn].tolist()
    credit: EditCredit = {"spans": [[start, end]], "rate": run.weight * delta / (end - start), "limit": CAP}
    judged = replace(trial, credit=credit if delta else None, verifications=trial.verifications + 2 * FORKS)
    return judged, FORKS * (2 * (run.turns - turn) - 1)


def _advantages(batch: Sequence[Played], arm: Arm) -> Floats:
    """A row for each trial, with that of the token which decides each turn."""
    rewards = [trial.utility if arm.on_utility else trial.reward for trial in batch]
    shared = group_advantages(rewards, [at // GROUP for at in range(len(batch))])
    rows = np.repeat(shared[:, None], len(batch[0].actions), axis=1)
    for row, trial in zip(rows, batch, strict=True):
        if trial.credit:
            row += credit_term(trial.credit, trial.mask, arm.mode)[trial.spans[:-1, 0]]
    return rows


def train(run: Run, trials: Trials) -> Outcome:
    """Until the held-out tasks are solved, or the trials are spent. All arms get the same tasks and seeds."""
    tasks = generate(run.family, run.turns, run.world, POOL + HELD_OUT)
    arm, exam, policy = ARMS[run.arm], Exam(tasks[POOL:]), Policy(run.rate)
    order = np.random.default_rng(run.world)
    solved = [exam.solved(policy)]
    count = turns = verifications = 0
    while solved[-1] < TARGET and count < run.most_trials:
        first = 2**20 * run.world + count
        chosen = [tasks[at] for at in order.integers(POOL, size=GROUPS)]
        batch = [
            each
            for at, task in enumerate(chosen)
            for each in trials.group(task, policy, first + GROUP * at, run)
        ]
        for at, trial in enumerate(batch if arm.forks else []):
            batch[at], sampled = _with_fork_credit(trial, trials, policy, run, 2**40 + FORKS * (first + at))
            turns += sampled
        kinds, actions = (
            np.array([each.task.kinds for each in batch]),
            np.array([each.actions for each in batch]),
        )
        policy.update(kinds, actions, _advantages(batch, arm))
        solved.append(exam.solved(policy))
        count += len(batch)
        turns += len(batch) * run.turns
        verifications += sum(trial.verifications for trial in batch)
    return Outcome(tuple(solved), count, turns, verifications)
