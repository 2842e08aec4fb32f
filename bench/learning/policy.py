"""The policy. It is no language model: for each kind of file, it is a softmax over ten candidate commands."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tasks import ACTIONS, BUG_KINDS, HEALTHY_KINDS, LOOKS, MODES, Task

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

EDITS_AT_FIRST = {"bug": 0.8, "healthy": 0.12}
"""It starts as a model that can tell a bug from a healthy file, but not what to do about it."""
BETAS = (0.9, 0.999)


def draws(seeds: ArrayLike, turns: ArrayLike) -> Floats:
    """A number in [0, 1) from the seed and the turn alone, so the order of requests changes nothing."""
    mixed = np.atleast_1d(np.asarray(seeds, np.uint64) * np.uint64(64) + np.asarray(turns, np.uint64))
    # SplitMix64's finaliser.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed >> np.uint64(11)) / 2.0**53


class Policy:
    def __init__(self, rate: float) -> None:
        edits = np.repeat(list(EDITS_AT_FIRST.values()), [BUG_KINDS, HEALTHY_KINDS])[:, None]
        is_look = np.arange(ACTIONS) < len(LOOKS)
        self._logits = np.log(np.where(is_look, (1 - edits) / len(LOOKS), edits / (ACTIONS - len(LOOKS))))
        self._rate, self._steps = rate, 0
        self._moments = [np.zeros_like(self._logits), np.zeros_like(self._logits)]
        self._settle()

    def choose(self, kinds: ArrayLike, drawn: Floats) -> Ints:
        chosen: Ints = (drawn[..., None] >= self._bounds[np.asarray(kinds)]).sum(axis=-1)
        return chosen

    def update(self, kinds: Ints, actions: Ints, advantages: Floats) -> None:
        """One step of Adam on the policy gradient. Each batch is used once, so GRPO's ratio is 1."""
        gradient = np.zeros_like(self._logits)
        np.add.at(gradient, (kinds, actions), advantages)
        gradient -= gradient.sum(axis=1, keepdims=True) * self.chances
        self._steps += 1
        for moment, beta, power in zip(self._moments, BETAS, (1, 2), strict=True):
            moment += (1 - beta) * (gradient**power - moment)
        mean, square = (
            moment / (1 - beta**self._steps) for moment, beta in zip(self._moments, BETAS, strict=True)
        )
        # Far above the usual epsilon, since Adam would make whole steps of rounding errors.
        self._logits += self._rate * mean / (np.sqrt(square) + 1e-6)
        self._settle()

    def _settle(self) -> None:
        weights = np.exp(self._logits - self._logits.max(axis=1, keepdims=True))
        self.chances: Floats = weights / weights.sum(axis=1, keepdims=True)
        self._bounds = self.chances.cumsum(axis=1)[:, :-1]


class Exam:
    """The share of these tasks that a policy solves. It is exact, so it adds no noise and costs no trial."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._kinds = np.array([task.kinds for task in tasks])
        self._telling = np.array([task.telling for task in tasks])
        # Where a test needs either of two files, those two stand apart from the files that must all be right.
        pairs = [
            (row, files) for row, task in enumerate(tasks) if not task.needs_all for files in task.tests[:1]
        ]
        self._is_either = np.zeros(self._kinds.shape, bool)
        for row, files in pairs:
            self._is_either[row, list(files)] = True

    def solved(self, policy: Policy) -> float:
        by_mode = policy.chances[:, len(LOOKS) :].reshape(len(policy.chances), -1, MODES).sum(axis=1)
        told = by_mode[self._kinds, self._telling]
        right = np.where(self._kinds < BUG_KINDS, told, 1 - told)
        neither = np.where(self._is_either, 1 - right, 1).prod(axis=1) * self._is_either.any(axis=1)
        return float((np.where(self._is_either, 1, right).prod(axis=1) * (1 - neither)).mean())
