import contextlib
import json

import numpy as np
import pytest
from documented import block_in
from scripted import reply_ids
from support import HELLO_TASK, LIMIT_SEC, SOLVE, SUBMIT, Server, eventually

from trialflow import InvalidRequestError

HOLD = None
PLAYS = {
    # By seed, then by weight version: the commands of the turns. The straggling group has seeds 0 to 3.
    0: {1: [SUBMIT]},
    1: {1: [SOLVE, HOLD], 2: [..., "ls", HOLD], 3: [..., ..., SUBMIT]},
    2: {1: [f"{SOLVE}; touch slow", SUBMIT]},
    3: {1: [HOLD], 2: [SUBMIT]},
    10: {1: [SUBMIT], 2: [SUBMIT]},
    11: {1: [SOLVE, SUBMIT], 2: [SOLVE, SUBMIT]},
}


class Weights(Server):
    """An engine with one version of the weights. It answers seeds from 10 on only once `is_late()`."""

    def __init__(self, version, is_late=lambda: True):
        self.asked = []
        self.held = {}
        self._version = version
        self._is_late = is_late
        super().__init__(self._answer)

    def _answer(self, method, _path, headers, body):
        if method == "GET":
            return 404, {}
        call = json.loads(body)
        seed = call["sampling_params"]["sampling_seed"]
        turn = bytes(id for id in call["input_ids"] if id < 256).count(b"# played")
        self.asked.append((seed, turn))
        command = PLAYS[seed][self._version][turn]
        if command is HOLD:
            self.held[headers["x-session-id"]] = turn
            self.closing.wait(LIMIT_SEC)
            return None
        if seed >= 10:
            eventually(self._is_late)
        sampled = [[-0.5, token, None] for token in played(command)]
        meta = {"finish_reason": {"type": "stop"}, "weight_version": str(self._version)}
        return 200, {"meta_info": meta | {"output_token_logprobs": sampled}}


def played(command):
    return reply_ids(f"{command} # played")


def test_stragglers_go_on_under_new_weights_until_their_group_is_whole(client, tmp_path, id):
    task, verifying, gate = tmp_path / "task", tmp_path / "verifying", tmp_path / "gate"
    wait = f"if [[ -e slow ]]; then touch {verifying}; until [[ -e {gate} ]]; do sleep 0.1; done; fi\n"
    for name, content in HELLO_TASK.items():
        (task / name).parent.mkdir(parents=True, exist_ok=True)
        (task / name).write_text(content + wait if name == "tests/test.sh" else content)

    def straggling(version, held):
        """The step may end: some members are stuck, each at a checkpoint, and one more has been scored."""
        stuck = dict(engines[version].held)
        scored = client.list_trials({"test": id, "seed": "0"}, status="scored")
        is_kept = all(turn in client.checkpoints(trial).exact for trial, turn in stuck.items())
        return len(stuck) == held and is_kept and verifying.exists() and len(scored) == version

    def request(seed, n, **fields):
        policy = {"api": "sglang", "model": "tiny", "sampling": {"seed": seed}}
        labels = {"test": id, "seed": seed}
        return {
            "task": task,
            "agent": {"actions": "text"},
            "policy": policy,
            "labels": labels,
            "n": n,
        } | fields

    engines = {
        1: Weights(1, lambda: straggling(1, 2)),
        2: Weights(2, lambda: straggling(2, 1)),
        3: Weights(3),
    }
    credit = {"utility": "reward", "control": False}
    rollouts = client.partial_rollouts([request(0, 4, credit=credit), *[request(10, 2)] * 2], at_once=2)

    def step(version):
        with contextlib.closing(engines[version]) as engine:
            return next(rollouts.step(1, policy={"base_url": engine.url}, labels={"step": version}))

    try:
        assert [(step(version)[0], rollouts.unfinished) for version in (1, 2)] == [(1, (0,)), (2, (0,))]
    finally:
        gate.touch()
    index, group = step(3)

    assert (index, rollouts.unfinished, list(rollouts.step(1))) == (0, (), [])
    assert list(group.rewards) == [0, 1, 1, 0]
    assert group.advantages == pytest.approx((group.rewards - 0.5) / np.sqrt(1 / 3), abs=1e-4)
    later = [sorted(call for call in engines[version].asked if call[0] < 10) for version in (2, 3)]
    assert later == [[(1, 1), (1, 2), (3, 0)], [(1, 2)]]
    results = client.member_results(group)
    assert [result.labels["step"] for result in results] == ["1", "3", "1", "2"]
    assert [result.fork_of and result.fork_of.turn for result in results] == [None, 2, None, None]
    tokens = client.tokens(results[1].id)
    assert [span.version for span in tokens.weight_spans] == ["1", "2", "3"]
    assert list(tokens.response_ids[tokens.response_mask == 1]) == played(SOLVE) + played("ls") + played(
        SUBMIT
    )
    assert [(block.start_step, block.delta) for block in results[1].credit.blocks] == [(0, 1)]


def test_a_failed_member_is_refilled_and_a_group_that_is_too_old_is_dropped(client, engine, policy, id):
    engine.scripts = ["fails", "solves", "misses"]
    requests = [policy.request("hold", labels={"test": id}), engine.request(task="hello")]
    rollouts = client.partial_rollouts(requests, n=2, at_once=2, max_steps=1, shape=lambda t: 2 * t.reward)

    [(index, group)] = rollouts.step(1)

    assert (index, sorted(group.rewards), rollouts.unfinished) == (1, [0, 2], ())
    assert sorted(member.status for member in group.members) == ["failed", "scored", "scored"]
    assert [client.wait(trial.id).status for trial in client.list_trials({"test": id})] == ["aborted"] * 2


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({}, ValueError, "n must be a whole number"),
        ({"n": 2, "fork_of": {"trial": "t", "turn": 1}}, ValueError, "take no fork_of"),
        ({"n": 2, "agent": {"name": "external"}}, InvalidRequestError, "external agent"),
    ],
)
def test_partial_rollouts_refuse_what_cannot_go_on(client, fields, error, message):
    rollouts = client.partial_rollouts([{"task": "hello", **fields}])

    with pytest.raises(error, match=message):
        next(rollouts.step(1))
    assert rollouts.unfinished == ()


def test_the_manuals_forks(client, policy):
    names = {"client": client, "request": policy.request()}
    exec(block_in("python.md", "fork_group(parent").replace("n=8", "n=2"), names)

    parent, fork, group = names["parent"], names["fork"], names["group"]
    assert (parent.checkpoints.exact, parent.checkpoints.end, parent.moves) == ((0, 1), "exact", ())
    assert (fork.reward, fork.fork_of.trial, fork.fork_of.train_prefix) == (1, parent.id, False)
    assert (group.value, group.fork_of.turn, client.shaped(group, lambda _: 3).value) == (1, 1, 3)
    assert policy.calls == [("solve", 0)] + [("solve", 1)] * 4
    with pytest.raises(InvalidRequestError, match="These turns have one: 0, 1"):
        client.fork(parent.id, 5)


def test_the_manuals_partial_rollouts(client, engine):
    engine.scripts = ["solves", "misses"]
    batches = []
    names = {"client": client, "requests": [engine.request(task="hello")], "train": batches.append}
    names |= {"STEPS": 1, "GROUP_SIZE": 2, "GROUPS_PER_STEP": 1, "load_new_weights": lambda: None}
    exec(block_in("training-loop.md", "partial_rollouts"), names)

    assert [sorted(np.sign(advantage) for _, advantage in batch) for batch in batches] == [[-1, 1]]
