"""During an upgrade the gateway can be newer than the client, and say things that are new to it."""

import numpy as np
import pytest
from support import TOKEN

from trialflow import Client, PendingGroup, PendingTrial

NEW_VALUES = {"stop_reason": "new_reason", "kind": "new_kind", "reason": "new_reason", "step": "new_step"}


def with_news(value, key=None):
    """Gives every object a key, at any depth, and every open list of words a new word."""
    if isinstance(value, list):
        return [with_news(item) for item in value]
    if not isinstance(value, dict):
        return NEW_VALUES.get(key, value) if value is not None else None
    changed = {name: with_news(item, name) for name, item in value.items()}
    if key == "credit" and "status" in value:
        changed["status"] = "new_status"
    return changed | {"new_key": {"nested": [1]}}


@pytest.fixture
def older(proxy):
    def newer(_method, forward):
        status, body = forward()
        return status, with_news(body)

    proxy.fault = newer
    return Client(proxy.url, token=TOKEN)


def test_a_result_its_tokens_and_its_trajectory_are_read(older, client, engine):
    engine.scripts = ["solves"]
    result = older.run(engine.request(task="hello", credit={"utility": "reward"}))

    assert (result.status, result.reward, result.stop_reason) == ("scored", 1, "new_reason")
    assert (result.credit.status, [block.delta for block in result.credit.blocks]) == ("new_status", [1])
    assert result.raw["new_key"] == result.usage.raw["new_key"] == {"nested": [1]}
    tokens, plain = older.tokens(result.id), client.tokens(result.id)
    np.testing.assert_array_equal(tokens.response_ids, plain.response_ids)
    np.testing.assert_array_equal(tokens.credit.localized, plain.credit.localized)
    assert tokens.weight_spans == plain.weight_spans
    assert older.trajectory(result.id) == with_news(client.trajectory(result.id))


def test_a_new_kind_of_error_is_read_in_a_group_its_members_and_a_list(older, policy, id):
    group = older.run_group(policy.request("refuse", labels={"run": id}, on_failure="shrink"), 1)

    for [failed] in (group.members, [older.get(group.members[0].id)], older.list_trials({"run": id})):
        assert (failed.status, failed.reward, failed.error.kind) == ("failed", None, "new_kind")


def test_what_is_still_running_is_read(older, policy, id):
    older.submit_group(policy.request("hold"), 1, id=id)
    policy.asked("hold")
    group, trial = older.get_group(id), older.get(f"{id}.0")
    policy.release.set()

    assert (type(group), group.unfinished_ids) == (PendingGroup, (f"{id}.0",))
    assert (type(trial), trial.step) == (PendingTrial, "new_step")
    assert older.wait_group(id).rewards.tolist() == [1]
