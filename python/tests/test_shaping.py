import itertools
import math

import numpy as np
import pytest
from documented import block_in
from support import TOKEN

from trialflow._rows import row_inputs, row_keys


def test_shaped_rewards_get_new_advantages_and_a_failed_member_stays_out(client, engine):
    engine.scripts = ["solves", "misses", "misses", "fails"]
    group = client.run_group(engine.request(task="hello", on_failure="shrink"), n=4)

    shaped = client.shaped(group, lambda trial: trial.reward - 0.1 * len(client.tokens(trial.id).turn_spans))

    assert sorted(shaped.rewards) == pytest.approx([-0.1, -0.1, 0.7])
    assert shaped.advantages == pytest.approx(
        (shaped.rewards - 0.5 / 3) / shaped.rewards.std(ddof=1), abs=1e-4
    )
    assert [(m.reward, m.advantage) for m in shaped.members if m.status == "failed"] == [(None, None)]
    level = client.shaped(group, lambda trial: None if trial.reward else 5)
    assert (len(level.trial_ids), list(level.advantages), level.has_variance) == (2, [0, 0], False)
    with pytest.raises(ValueError, match="finite"):
        client.shaped(group, lambda _: math.nan)


def test_groups_stream_until_enough_have_variance_and_the_rest_are_cancelled(client, policy, id):
    models = itertools.chain(["hold", "solve", "alternate"], itertools.repeat("hold"))
    requests = (policy.request(model, labels={"test": id}) for model in models)

    stream = client.groups_with_variance(requests, n=2, count=1, at_once=2)
    index, group = next(stream)

    assert (index, sorted(group.rewards)) == (2, [0, 1])
    for trial in client.list_trials({"test": id}):
        client.wait(trial.id)
    assert sorted(t.status for t in client.list_trials({"test": id})) == ["aborted"] * 2 + ["scored"] * 4
    assert list(stream) == list(client.groups_with_variance([policy.request()], n=2, count=1)) == []


def test_a_group_without_a_reward_is_passed_over_with_a_warning(client, policy, caplog):
    request = policy.request("refuse", on_failure="shrink")

    assert list(client.groups_with_variance([request], n=2, count=1)) == []
    assert "has no reward" in caplog.text
    assert "HTTP 401" in caplog.text


def test_the_manuals_training_loop(deployment, engine, monkeypatch):
    monkeypatch.setenv("TRIALFLOW_URL", deployment.url)
    monkeypatch.setenv("TRIALFLOW_TOKEN", TOKEN)
    engine.scripts = ["solves", "misses", "misses"] * 100
    batches, paused = [], []
    names = {
        "train": batches.append,
        "load_new_weights": lambda: paused.append(names["client"].resume({"no": "such"})),
    }
    code = block_in("training-loop.md", "groups_with_variance")
    for old, new in {
        '"fix-parser", "slugify"': '"hello"',
        "http://127.0.0.1:30000": engine.url,
        "Qwen/Qwen3-8B": "tiny",
        '"max_turns": 30': '"actions": "text"',
        "= 100, 8, 4": "= 2, 3, 1",
    }.items():
        assert old in code
        code = code.replace(old, new)
    exec(code, names)

    assert paused == [[{"job": "my-job"}]] * 2
    assert [len(batch) for batch in batches] == [3, 3]
    for batch in batches:
        advantages = np.array([advantage for _, advantage in batch])
        lengths = np.array([tokens.response_mask.sum() for tokens, _ in batch])
        rewards = (lengths > lengths.min()) - lengths / 20_000
        assert advantages == pytest.approx((rewards - rewards.mean()) / rewards.std(ddof=1), abs=1e-4)


def test_a_row_brings_only_what_is_asked_for():
    prompt = np.array([{"role": "system", "content": "S"}, {"role": "user", "content": [{"text": "U"}]}])
    row = {"prompt": prompt, "instruction": "", "extra_info": {"env": {"A": "a", "B": None}, "patch": "gold"}}

    assert row_inputs(row, []) == {}
    assert row_inputs(row, ["instruction", "env"]) == {"env": {"A": "a"}}
    assert row_inputs(row, ["prompt"]) == {"system_prompt": "S", "instruction": "U"}
    assert row_inputs(row | {"metadata": '{"instruction": "I"}'}, ["instruction", "prompt", "metadata"]) == {
        "system_prompt": "S",
        "instruction": "I",
        "metadata": {"instruction": "I"},
    }
    assert row_inputs(row | {"metadata": {}}, ["metadata"]) == {"metadata": {}}
    with pytest.raises(ValueError, match="a user's message"):
        row_inputs({"prompt": prompt[:1]}, ["prompt"])
    with pytest.raises(ValueError, match="from_row"):
        row_keys(["patch"])
