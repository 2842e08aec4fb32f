"""What real trials of these tasks give, worked out in this process. `main.py check` holds it against them."""

import hashlib
from functools import cache

import numpy as np
from learn import ARMS, CAP, FORKS, GROUP, Played, Run
from policy import Floats, Ints, Policy, draws
from tasks import ACTIONS, BUG_KINDS, Task, leaves_scratch, mode_of, reply, utility

from trialflow import CreditArrays, Tokens
from trialflow._credit import EditCredit, edit_credit

MODE = np.array([-1 if (mode := mode_of(action)) is None else mode for action in range(ACTIONS)])
LENGTH = np.array([len(reply(0, action)) + 1 for action in [*range(ACTIONS), None]])
"""A token for each byte, and one that ends the reply."""


@cache
def _healthy(task: Task) -> list[int]:
    return [file for file, kind in enumerate(task.kinds) if kind >= BUG_KINDS]


def _verdict(task: Task, told: list[bool]) -> tuple[float, float]:
    """The reward and U, given which files have their telling mode."""
    passes = all if task.needs_all else any
    unfixed = sum(not passes(told[file] for file in files) for files in task.tests)
    broken = sum(told[file] for file in _healthy(task))
    return float(unfixed + broken == 0), utility(unfixed, len(task.tests), broken)


def _selected_block(actions: list[int], rule: str, key: str) -> list[int] | None:
    """Its turns. Under "strict" the last turn's clean-up is an edit, and rules out blocks with scratch."""
    last = len(actions)
    scratched = {turn for turn, action in enumerate(actions) if rule == "strict" and leaves_scratch(action)}
    blocks: list[list[int]] = []
    for turn in [turn for turn, action in enumerate(actions) if mode_of(action) is not None] + [last][
        : len(scratched)
    ]:
        if blocks and blocks[-1][-1] == turn - 1:
            blocks[-1].append(turn)
        else:
            blocks.append([turn])
    eligible = [at for at, turns in enumerate(blocks) if last in turns or scratched.isdisjoint(turns)]
    ranked = min(eligible, key=lambda at: hashlib.sha256(f"{key}|{at}".encode()).digest(), default=None)
    return None if ranked is None else blocks[ranked]


def _credit(spans: Ints, block: list[int], delta: float, weight: float) -> EditCredit | None:
    """From the server's arrays, over a response without the observations, which no advantage depends on."""
    total, start, end = int(spans[-1, 1]), int(spans[block[0], 0]), int(spans[block[-1], 1])
    scale = min(1, CAP * (end - start) / (weight * abs(delta) * total))
    localized: Floats = np.zeros(total)
    localized[start:end] = weight * delta * scale * total / (end - start)
    ones = np.ones(total, np.int64)
    arrays = CreditArrays(localized, np.full(total, weight * delta * scale), scale)
    return edit_credit(Tokens({}, ones[:0], ones, ones, localized, spans, (), None, arrays))


def _sample(task: Task, policy: Policy, seed: int, count: int) -> Ints:
    return policy.choose(
        task.kinds, draws(np.arange(seed, seed + count)[:, None], np.arange(len(task.kinds)))
    )


class Replica:
    def group(self, task: Task, policy: Policy, seed: int, run: Run) -> list[Played]:
        sampled, rule = _sample(task, policy, seed, GROUP), ARMS[run.arm].rule
        lengths = LENGTH[np.pad(sampled, ((0, 0), (0, 1)), constant_values=ACTIONS)]
        ends = lengths.cumsum(axis=1)
        all_spans, all_told = (
            np.stack([ends - lengths, ends], axis=-1),
            (MODE[sampled] == task.telling).tolist(),
        )
        played = []
        for at, (actions, spans, told) in enumerate(zip(sampled, all_spans, all_told, strict=True)):
            reward, final = _verdict(task, told)
            block = _selected_block(actions.tolist(), rule, f"{seed}|{at}") if rule else None
            credit = None
            if block:
                delta = (
                    final - _verdict(task, [each and file not in block for file, each in enumerate(told)])[1]
                )
                credit = _credit(spans, block, delta, run.weight) if delta else None
            mask = np.ones(spans[-1, 1], np.int64)
            played.append(Played("", task, actions, reward, final, mask, spans, credit, 1 + bool(block)))
        return played

    def value(self, trial: Played, turn: int, policy: Policy, seed: int) -> float:
        forks = _sample(trial.task, policy, seed, FORKS)
        forks[:, :turn] = trial.actions[:turn]
        return (
            sum(_verdict(trial.task, told)[0] for told in (MODE[forks] == trial.task.telling).tolist())
            / FORKS
        )
