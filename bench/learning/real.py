"""Real trials: a trialflow service, its sandboxes and verifiers, and the Python client."""

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from engine import Engine, write_tokenizer
from learn import ARMS, CAP, FORKS, GROUP, Played, Run
from policy import Policy
from tasks import ACTIONS, Task, reply, utility

from trialflow import Client, GroupResult
from trialflow._credit import edit_credit

CLI = Path(__file__).parents[2] / "dist/cli/main.js"


def _whole(group: GroupResult, size: int) -> GroupResult:
    """A refill has another seed, so the run could not be repeated."""
    if len(group.members) > size or len(group.trial_ids) < size:
        raise RuntimeError(f"A trial of {group.id} failed: {[member.error for member in group.members]}")
    return group


class Real:
    def __init__(self, client: Client, engine: Engine, tasks_dir: Path) -> None:
        self._client, self._engine, self._tasks_dir = client, engine, tasks_dir

    def group(self, task: Task, policy: Policy, seed: int, run: Run) -> list[Played]:
        if not (self._tasks_dir / task.name).exists():
            task.write(self._tasks_dir / task.name)
        self._engine.policy, arm = policy, ARMS[run.arm]
        request = {
            "task": task.name,
            "agent": {"actions": "text"},
            "policy": {
                "api": "sglang",
                "base_url": self._engine.url,
                "model": "bytes",
                "sampling": {"seed": seed},
            },
        }
        if arm.rule:
            # The verifier is deterministic, and all the work is in the patch.
            request["credit"] = {
                "rule": arm.rule,
                "key": str(seed),
                "lambda": run.weight,
                "cap": CAP,
                "control": False,
            }
        if arm.forks:
            request["checkpoints"] = {"every_turns": 1}
        return [
            self._played(id, task) for id in _whole(self._client.run_group(request, GROUP), GROUP).trial_ids
        ]

    def value(self, trial: Played, turn: int, policy: Policy, seed: int) -> float:
        self._engine.policy = policy
        forks = _whole(
            self._client.fork_group(trial.id, turn, FORKS, policy={"sampling": {"seed": seed}}), FORKS
        )
        assert forks.value is not None
        return forks.value

    def _played(self, id: str, task: Task) -> Played:
        result, tokens = self._client.wait(id), self._client.tokens(id)
        status = result.credit.status if result.credit else None
        if result.reward is None or result.rewards is None or status == "unavailable":
            raise RuntimeError(f"The trial {id} lacks its reward or its credit: {result.raw}")
        said = [bytes(tokens.response_ids[start : end - 1].tolist()) for start, end in tokens.turn_spans[:-1]]
        actions = [
            [reply(file, each) for each in range(ACTIONS)].index(text) for file, text in enumerate(said)
        ]
        return Played(
            *(id, task, np.array(actions), result.reward),
            utility(result.rewards["unfixed"], len(task.tests), result.rewards["broken"]),
            *(tokens.response_mask, tokens.turn_spans, edit_credit(tokens), 1 + (status == "ok")),
        )


@contextlib.contextmanager
def real_trials(sandbox: str = "local") -> Iterator[Real]:
    """On a service of its own, which ends with the block."""
    with tempfile.TemporaryDirectory() as name, Engine() as engine:
        folder = Path(name)
        write_tokenizer(folder / "tokenizers/bytes")
        (folder / "tasks").mkdir()
        places = [f"--{each}-dir={folder / each}" for each in ("data", "trials", "tasks", "tokenizers")]
        flags = [
            "--port=0",
            f"--sandbox={sandbox}",
            f"--max-concurrent={GROUP}",
            "--min-free-disk-mb=0",
            *places,
        ]
        with (
            (folder / "log").open("w") as log,
            subprocess.Popen(["node", CLI, "serve", *flags], stderr=log) as service,
        ):
            try:
                while not (ready := [line for line in _lines(folder / "log") if '"gateway ready' in line]):
                    if service.poll() is not None:
                        raise RuntimeError(f"trialflow serve exited: {(folder / 'log').read_text()}")
                    time.sleep(0.1)
                yield Real(Client(json.loads(ready[0])["url"]), engine, folder / "tasks")
            finally:
                service.terminate()
                engine.shutdown()


def _lines(path: Path) -> list[str]:
    return path.read_text().split("\n")[:-1]
