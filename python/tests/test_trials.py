import asyncio
import dataclasses
import inspect
import pickle

import numpy as np
import pytest
from support import SOLVE, SUBMIT, TOKEN, eventually

from trialflow import AsyncClient, Client, PendingGroup, PendingTrial


def test_run_gives_the_result_with_its_credit_trajectory_and_patch(client, policy):
    result = client.run(policy.request(agent={"max_turns": np.int64(5)}, credit={"utility": "reward"}))

    assert (result.status, result.reward, result.stop_reason) == ("scored", 1, "submitted")
    assert result.usage.commands == 2
    assert [(block.paths, block.delta) for block in result.credit.blocks] == [(["hello.txt"], 1)]
    entries = client.trajectory(result.id)["entries"]
    assert [entry["data"]["command"] for entry in entries if entry["type"] == "command"] == [SOLVE, SUBMIT]
    assert b"+hello" in client.patch(result.id)
    assert client.request(result.id)["request"]["agent"]["max_turns"] == 5
    assert isinstance(client.verifier_output(result.id), str)
    assert client.list_trials(task="another") == []
    assert pickle.loads(pickle.dumps(result)) == client.get(result.id)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.reward = 0


def test_a_failed_trial_is_a_result_without_a_reward(async_client, policy):
    result = asyncio.run(async_client.run(policy.request("refuse")))

    assert (result.status, result.reward, result.error.kind) == ("failed", None, "policy_server")


def test_unknown_fields_are_kept_in_raw(proxy, policy):
    def from_a_newer_gateway(_method, forward):
        status, body = forward()
        return status, body | {"novel": 7}

    proxy.fault = from_a_newer_gateway
    result = Client(proxy.url, token=TOKEN).run({"task": "hello", "agent": {"name": "nop"}})

    assert (result.reward, result.raw["novel"]) == (0, 7)


def test_a_wait_that_times_out_leaves_the_trial_running_and_is_no_outage(client, policy, caplog):
    id = client.submit(policy.request("hold"))
    with pytest.raises(TimeoutError, match=id):
        client.wait(id, timeout=0.2)
    assert isinstance(client.get(id), PendingTrial)
    assert caplog.text == ""

    policy.release.set()
    assert client.wait(id).reward == 1


def test_trials_are_listed_and_cancelled_by_label(client, policy, id):
    labels = {"run": id, "note": "a&b=c d"}
    ours = {client.submit(policy.request("hold", labels=labels)) for _ in range(2)}
    other = client.submit(policy.request("hold", labels={"run": id}))
    eventually(lambda: {trial.id for trial in client.list_trials(labels)} == ours)

    assert set(client.cancel_labelled(labels)) == ours
    assert [client.wait(id).status for id in ours] == ["aborted"] * 2
    assert {trial.id for trial in client.list_trials({"run": id}, status="aborted")} == ours
    assert len(client.list_trials(labels, limit=1)) == 1
    assert isinstance(client.cancel(other), PendingTrial)
    assert client.wait(other).status == "aborted"


def test_a_group_gives_arrays_in_the_order_of_its_members(client, policy):
    group = client.run_group(policy.request("alternate"), n=2)

    assert (group.status, group.has_variance, sorted(group.rewards)) == ("scored", True, [0, 1])
    assert group.rewards.dtype == group.advantages.dtype == np.float64
    assert list(np.sign(group.advantages)) == list(2 * group.rewards - 1)
    aligned = list(zip(group.trial_ids, group.rewards, strict=True))
    assert [(result.id, result.reward) for result in client.member_results(group)] == aligned
    assert client.get_group(group.id) == group


def test_a_group_of_failures_has_empty_arrays_rather_than_zeros(async_client, policy):
    group = asyncio.run(async_client.run_group(policy.request("refuse", n=1, on_failure="shrink")))

    assert (group.status, group.rewards.shape, group.advantages.shape) == ("failed", (0,), (0,))
    assert [(member.reward, member.error.kind) for member in group.members] == [(None, "policy_server")]


def test_a_group_is_submitted_watched_and_cancelled(client, policy):
    id = client.submit_group(policy.request("hold"), n=2)
    policy.asked("hold", times=2)
    pending = client.get_group(id)
    assert isinstance(pending, PendingGroup)
    assert len(pending.unfinished_ids) == 2

    client.cancel_group(id)
    assert client.wait_group(id).status == "aborted"


def test_as_completed_yields_in_the_order_of_finishing(client, policy):
    seen = []
    for index, result in client.as_completed([policy.request("hold"), policy.request()]):
        seen.append((index, result.reward))
        policy.release.set()

    assert seen == [(1, 1), (0, 1)]


def test_the_blocking_client_has_every_method_of_the_async_one():
    # Types may differ, since only the async one also takes async functions and iterables.
    def methods(cls):
        return {
            name: [(each.name, each.kind, each.default) for each in inspect.signature(f).parameters.values()]
            for name, f in inspect.getmembers(cls, inspect.isfunction)
        }

    assert methods(Client) == methods(AsyncClient)
