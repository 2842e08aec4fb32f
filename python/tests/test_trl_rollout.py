"""The part of the TRL adapter that needs no TRL. trainers/test_trl.py runs it in the real trainer."""

from types import SimpleNamespace

import pytest
from scripted import reply_ids
from support import HELLO_TASK, SUBMIT

from trialflow import NotFoundError, TrialflowError
from trialflow.trl import Rollout, trial_reward


def trainer(**fields):
    args = SimpleNamespace(
        temperature=0.7, top_p=0.9, top_k=0, min_p=None, repetition_penalty=1.0, max_completion_length=500
    )
    defaults = {
        "args": args,
        "tools": [],
        "num_generations": 3,
        "model": SimpleNamespace(training=True),
        "accelerator": SimpleNamespace(process_index=0),
        "state": SimpleNamespace(global_step=4),
        "processing_class": SimpleNamespace(pad_token_id=7),
    }
    return SimpleNamespace(**defaults | fields)


def test_only_a_scored_trial_has_a_reward_and_tokens_to_train(client, engine):
    engine.scripts = ["misses", "fails", "is aborted"]
    metrics = {}

    output = Rollout(engine.request(), client)(["hello"] * 3, trainer())
    rewards = trial_reward(**output, log_metric=metrics.__setitem__)

    rows = zip(output["trial"], rewards, output["completion_ids"], output["env_mask"], strict=True)
    reply = reply_ids(SUBMIT)
    assert {trial.status: row for trial, *row in rows} == {
        "scored": [0, reply, [1] * len(reply)],
        "failed": [None, [7], [0]],
        "aborted": [None, [7], [0]],
    }
    assert metrics["trialflow/failed"] == 1 / 3
    sampling = engine.sampling[0]
    assert (sampling["temperature"], sampling["top_p"], sampling["max_new_tokens"]) == (0.7, 0.9, 500)


def test_a_zero_for_what_the_policy_broke_is_trained_on(deployment, client, engine):
    verifier = HELLO_TASK["tests/test.sh"].replace("\nif", "\n. ./settings.sh\nif")
    for name, content in (HELLO_TASK | {"tests/test.sh": verifier}).items():
        path = deployment.folder / "tasks/fragile" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    engine.scripts = ["breaks the verifier", "breaks the sandbox"]
    metrics = {}

    output = Rollout(engine.request(), client)(["fragile"] * 2, trainer())

    assert trial_reward(**output, log_metric=metrics.__setitem__) == [0, 0]
    assert all(any(mask) for mask in output["env_mask"])
    assert metrics["trialflow/broke"] == 1
    results = {engine.script_of[each.result.id]: each.result for each in output["trial"]}
    assert results["breaks the verifier"].verifier_broken is True
    assert results["breaks the sandbox"].stop_reason == "sandbox_broken"
    assert all(result.evidence and result.task_sha256 for result in results.values())


def test_steps_in_a_row_without_a_scored_trial_end_the_run_with_the_cause(client, engine):
    engine.scripts = ["fails", "misses", "fails", "fails", "fails"]
    rollout = Rollout(engine.request(), client, max_unscored_steps=2)
    for _ in range(3):
        rollout(["hello"], trainer())
    rollout(["hello"], trainer(model=SimpleNamespace(training=False), num_generations_eval=1))

    with pytest.raises(TrialflowError, match=r"in 2 steps in a row.*policy_server.*HTTP 401"):
        rollout(["hello"], trainer())


@pytest.mark.parametrize(
    ("prompt", "request_fields", "trainer_fields", "error", "message"),
    [
        ([{"role": "user", "content": "hi"}], {}, {}, ValueError, "must hold names of tasks"),
        ("no-such-task", {}, {}, NotFoundError, "no-such-task"),
        ("hello", {"policy": {"base_url": "http://127.0.0.1", "model": "m"}}, {}, ValueError, "exact tokens"),
        ("hello", {"credit": {}}, {}, ValueError, "Use trialflow.trl.TrialTrainer"),
        ("hello", {}, {"tools": [print]}, ValueError, "has tools"),
    ],
)
def test_a_setup_that_cannot_train_is_refused(
    client, engine, prompt, request_fields, trainer_fields, error, message
):
    with pytest.raises(error, match=message):
        Rollout(engine.request(**request_fields), client)([prompt], trainer(**trainer_fields))
