"""What the miles, verl and SkyRL adapters do without their trainers. tests/trainers has the rest."""

import asyncio
import math
import subprocess
import sys

import httpx
import numpy as np
import pytest
from player import EDIT, MISSED, ROUTING, Refusal, routing
from support import TOKEN

from trialflow import miles
from trialflow._adapter import read_settings, row_fields, stand_in_reward
from trialflow._bridge import Generation, bridge, run_bridged


@pytest.fixture
def player(player, monkeypatch):
    monkeypatch.setenv("TRIALFLOW_TOKEN", TOKEN)
    return player


def test_no_adapter_imports_its_trainer():
    trainers = {"miles", "ray", "skyrl", "torch", "verl"}
    code = (
        f"import sys, trialflow.miles, trialflow.skyrl, trialflow.verl; print({trainers} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_trials_sample_through_the_bridge(deployment, player):
    async def generate(trial, prompt, sampling):
        try:
            ids, finish = player.reply(trial, prompt, sampling["max_tokens"])
        except Refusal:
            raise ValueError("scripted") from None
        logprobs = [math.nan if id == ord("H") else -0.5 for id in ids]
        reason = "aborted" if finish == "abort" else "completed"
        return Generation(ids, logprobs, reason, routing(len(prompt) + len(ids) - 1), weight_version=3)

    async def run(script):
        request = {
            "task": player.task(script),
            "agent": {"actions": "text"},
            "policy": {"model": "tiny", "routed_experts": ROUTING},
            "limits": {"response_length": 500},
        }
        return await run_bridged(read_settings({"url": deployment.url}), request, generate, pad_id=0)

    async def run_all():
        return await asyncio.gather(*map(run, ["is interrupted", "rambles", "fails"]))

    resumed, cut, failed = asyncio.run(run_all())

    trained = np.array(resumed.response_ids)[np.array(resumed.response_mask) > 0].tolist()
    assert (resumed.reward, resumed.result.weight_versions.max) == (1, "3")
    assert trained == [id for id in [*EDIT, *b"Hm, ", *MISSED] if id != ord("H")]
    rows = len(resumed.prompt_ids) + len(resumed.response_ids) - 1
    np.testing.assert_array_equal(resumed.routed_experts, routing(rows))
    assert (cut.reward, cut.result.stop_reason, len(cut.response_ids)) == (1, "response_length", 500)
    assert (failed.reward, failed.response_mask, failed.routed_experts.tolist()) == (
        None,
        [0],
        [[[0, 1]] * 3],
    )
    assert "ValueError: scripted" in failed.result.error.message


def test_the_bridge_serves_only_its_trial_and_stops_what_was_abandoned():
    async def run():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def generate(*_):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        async with httpx.AsyncClient(headers={"x-session-id": "t"}, trust_env=False, timeout=60) as http:
            async with bridge(generate, "127.0.0.1") as url:
                guess = await http.post(
                    httpx.URL(url).copy_with(path="/v1/completions"), json={"prompt": [1]}
                )
                assert (guess.status_code, started.is_set()) == (404, False)
                call = asyncio.create_task(http.post(f"{url}/v1/completions", json={"prompt": [1]}))
                await started.wait()
                call.cancel()
                await asyncio.wait_for(cancelled.wait(), 60)
            with pytest.raises(httpx.ConnectError):
                await http.post(f"{url}/v1/completions")

    asyncio.run(run())


def test_miles_gets_a_reward_or_none_and_its_hook_cancels(deployment, client, policy, monkeypatch, id):
    monkeypatch.setenv("AGENT_SERVER_URL", deployment.url)
    monkeypatch.setenv("TRIALFLOW_TOKEN", TOKEN)

    def run(model, task="hello"):
        monkeypatch.setenv("AGENT_MODEL_NAME", model)
        row = {"instance_id": task, "patch": "gold"}
        return miles.run(f"{policy.url}/sessions/{id}-{model}", "unused", {"temperature": 1, "n": 1}, row)

    async def flushed():
        call = asyncio.create_task(run("hold"))
        await asyncio.to_thread(policy.asked, "hold")
        await miles.abort(None)
        return await call

    solved, failed, missing = (asyncio.run(run(*each)) for each in [["solve"], ["refuse"], ["x", "nowhere"]])
    assert (solved["reward"], solved["agent_metrics"]["turns"]) == (1, 2)
    assert (failed["reward"], failed["trialflow"]["error"]["kind"]) == (None, "policy_server")
    assert (missing["reward"], "nowhere" in missing["trialflow"]["refusal"]) == (None, True)
    assert asyncio.run(flushed())["reward"] is None
    assert client.wait(f"{id}-hold").status == "aborted"


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"task": "a", "patch": "gold"}, {"task": "a"}),
        ({"task": None, "extra_info": {"instance_id": "b", "tool_selection": None}}, {"task": "b"}),
        ({"task": "a", "tool_selection": np.array([])}, {"task": "a"}),
        (
            {"extra_info": {"task": "a", "tool_selection": np.array(["bash", "lint"], dtype=object)}},
            {"task": "a", "tool_selection": ["bash", "lint"]},
        ),
    ],
)
def test_a_row_gives_its_task_and_tools(row, fields):
    assert row_fields(row) == fields


@pytest.mark.parametrize(
    ("read", "given", "message"),
    [
        (row_fields, {"prompt": [], "extra_info": {"index": 0}}, "in task or instance_id.*index, prompt"),
        (row_fields, {"task": "a", "tool_selection": "bash"}, "list of names"),
        (read_settings, "http://host", "trialflow must be a mapping"),
        (read_settings, {"requests": {}}, "no setting trialflow.requests"),
        (read_settings, {"request": {"policy": None}}, "request.policy must be a mapping"),
        (read_settings, {"request": {"credit": None}}, "Write {}"),
        (read_settings, {"request": {"credit": {}}, "credit_mode": "local"}, "localized"),
        (read_settings, {"credit_mode": "broadcast"}, "no effect"),
    ],
)
def test_bad_input_is_named(read, given, message):
    with pytest.raises(ValueError, match=message):
        read(given)


def test_a_stand_in_adds_no_variance_to_equal_rewards():
    assert (stand_in_reward([0.1] * 3), stand_in_reward([1, 0, 1, 0])) == (0.1, 0.5)
