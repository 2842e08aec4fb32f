"""miles's own argument parser, rollout loop and session server, judged on its final training data."""

import asyncio
import contextlib
import json
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from documented import arguments_in, block_in
from miles.backends.training_utils.loss_hub.advantages import compute_advantages
from miles.ray.rollout.metrics import log_rollout_data
from miles.ray.rollout.rollout_data_conversion import postprocess_rollout_data
from miles.ray.rollout.train_data_conversion import convert_samples_to_train_data
from miles.rollout.base_types import RolloutFnConstructorInput, RolloutFnTrainInput
from miles.rollout.data_source import RolloutDataSourceWithBuffer
from miles.rollout.inference_rollout.inference_rollout_common import InferenceRolloutFn
from miles.rollout.session.server import SessionServer
from miles.utils import http_utils
from miles.utils.arguments import parse_args
from miles.utils.test_utils.uvicorn_thread_server import UvicornThreadServer
from miles.utils.tracking_utils import tracking
from omegaconf import OmegaConf
from player import (
    DELEGATED,
    DELEGATED_ROWS,
    DONE,
    EDIT,
    LAYERS,
    MISSED,
    PROGRAM,
    SOLVED,
    TITLE,
    Refusal,
    packed,
    routing,
    standardized,
)
from scripted import END
from support import TOKEN, Server
from transformers import LlamaConfig

from trialflow import TrialflowError


def message_of(ids):
    text = bytes(id for id in ids if id != END).decode()
    if not text.startswith("<tool_call>"):
        return {"role": "assistant", "content": text}
    call = json.loads(text.split("\n")[1])
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call_0", "type": "function", "function": function}],
    }


class Router(Server):
    """SGLang's router, with the fields that miles's fork adds to a chat completion."""

    def __init__(self, player):
        self.asked = []
        self._player = player
        super().__init__(self._answer)

    def _answer(self, _method, path, headers, body):
        if path != "/v1/chat/completions":
            return 200, {"workers": [], "urls": []}
        asked = json.loads(body)
        self.asked.append(asked)
        prompt = asked["input_ids"]
        try:
            ids, finish_reason = self._player.reply(headers["x-session-id"], prompt, asked["max_tokens"])
        except Refusal:
            return 401, {"error": {"message": "scripted"}}
        rows = routing(len(prompt) + len(ids) - 1)[asked.get("routed_experts_start_len", 0) :]
        choice = {
            "message": message_of(ids),
            "finish_reason": finish_reason,
            "meta_info": {
                "output_token_logprobs": [[-0.5, id, None] for id in ids],
                "completion_tokens": len(ids),
                "routed_experts": packed(rows),
            },
        }
        return 200, {
            "choices": [choice],
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)},
        }


@pytest.fixture
def router(player):
    with contextlib.closing(Router(player)) as router:
        yield router


@pytest.fixture
def rollout(deployment, player, router, tmp_path, monkeypatch):
    """Runs the documented arguments. Gives rows of (sample, trained ids, advantages), and the data."""
    monkeypatch.setenv("TRIALFLOW_TOKEN", TOKEN)
    model = deployment.folder / "tokenizers/tiny"
    LlamaConfig(vocab_size=300, num_hidden_layers=LAYERS).save_pretrained(model)
    request = {"agent": {"actions": "text"}, "limits": {"agent_timeout_sec": 10}}

    def rollout(tasks, size, *more, kept=None, request=request, backend="fsdp", from_row=()):
        kept = kept or len(tasks)
        rows = [{"prompt": player.own_prompt(), "metadata": {"instance_id": task}} for task in tasks]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {"trialflow": {"url": deployment.url, "request": request, "from_row": from_row}}
        OmegaConf.save(
            OmegaConf.merge(OmegaConf.create(block_in("miles.md", "trialflow:")), settings),
            tmp_path / "c.yaml",
        )
        argv = f"""
            --custom-config-path {tmp_path}/c.yaml --prompt-data {tmp_path}/rows.jsonl --input-key prompt
            --train-backend fsdp --hf-checkpoint {model} --tito-model default --num-rollout 1
            --rollout-batch-size {kept} --over-sampling-batch-size {len(tasks)} --n-samples-per-prompt {size}
            --global-batch-size {kept * size} --rollout-num-gpus 1 --rollout-num-gpus-per-engine 1
            --rollout-max-response-len 200 --rollout-temperature 0.7
            --sglang-router-ip 127.0.0.1 --sglang-router-port {router.server_port}
        """
        monkeypatch.setattr(sys, "argv", ["", *arguments_in("miles.md", "train.py"), *argv.split(), *more])
        args = parse_args()
        args.num_layers, args.use_rollout_routing_replay = LAYERS, True
        # Megatron's own parser needs a GPU build.
        args.train_backend = backend
        # It belongs to one event loop.
        monkeypatch.setattr(http_utils, "_http_client", None)
        http_utils.init_http_client(args)

        port = http_utils.find_available_port(31000)
        args.session_server_ip, args.session_server_ports = "127.0.0.1", [port]
        sessions = UvicornThreadServer(SessionServer(args, router.url).app, host="127.0.0.1", port=port)
        sessions.start()
        try:
            source = RolloutDataSourceWithBuffer(args)
            function = InferenceRolloutFn(RolloutFnConstructorInput(args=args, data_source=source))
            return final_rows(args, asyncio.run(function(RolloutFnTrainInput(rollout_id=0))).samples)
        finally:
            sessions.stop()

    return rollout


def final_rows(args, groups):
    samples, metadata = postprocess_rollout_data(args, groups, {"dp_size": 1})
    for sample in samples:
        sample.validate()
    with mock.patch.object(tracking, "log") as log:
        log_rollout_data(0, args, samples, {}, 1.0)
    data = convert_samples_to_train_data(args, samples, metadata, None, None)
    data["logged"] = {name: value for call in log.call_args_list for name, value in call.args[1].items()}
    masks = [torch.tensor(mask) for mask in data["loss_masks"]]
    advantages, _ = compute_advantages(
        args=args,
        kl=[torch.zeros(len(mask)) for mask in masks],
        rewards=data["rewards"],
        log_probs=None,
        loss_masks=masks,
        total_lengths=[len(tokens) for tokens in data["tokens"]],
        response_lengths=data["response_lengths"],
    )
    rows = [
        (sample, torch.tensor(tokens[-len(mask) :])[mask > 0].tolist(), values[mask > 0].numpy())
        for sample, tokens, mask, values in zip(samples, data["tokens"], masks, advantages, strict=True)
    ]
    return rows, data


def script_of(sample, player):
    return player.script_of[sample.metadata["trialflow"]["id"]]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_scored_trials_train_and_the_rest_move_nothing(rollout, player, router, version):
    groups = [
        ["cannot start", "solves", "misses", "times out", "fails", "is aborted"],
        ["solves", "solves", "solves", "solves", "solves", "fails"],
        ["solves", *["cannot start"] * 5],
    ]
    rows, data = rollout([player.task(*scripts) for scripts in groups], 6, "--use-session-server", version)

    assert len(rows) == 18
    trained = {"solves": SOLVED, "misses": MISSED, "times out": EDIT}
    for at, (sample, tokens, advantages) in enumerate(rows):
        script = script_of(sample, player)
        assert tokens == trained.get(script, [])
        expected = standardized(script != "misses", [1, 0, 1]) if at < 6 else 0
        np.testing.assert_allclose(advantages, expected, atol=1e-5)
        np.testing.assert_array_equal(data["rollout_routed_experts"][at], routing(len(sample.tokens) - 1))
        assert len(data["rollout_log_probs"][at]) == sample.response_length
        assert sample.status != sample.Status.ABORTED
    assert {asked["temperature"] for asked in router.asked} == {0.7}


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_interrupted_reply_is_replaced_and_a_cut_one_ends_the_trial(rollout, player, version):
    rows, data = rollout([player.task("is interrupted", "rambles")], 2, "--use-session-server", version)

    assert {script_of(sample, player): tokens for sample, tokens, _ in rows} == {
        "is interrupted": [*EDIT, *MISSED],
        "rambles": [*EDIT, *b"z" * 200],
    }
    assert data["raw_reward"] == [1, 1]


@pytest.mark.parametrize(("version", "backend"), [("v1", "megatron"), ("v2", "fsdp"), ("v2", "megatron")])
def test_a_program_counts_once_and_trains_what_the_setup_can_take(rollout, player, version, backend):
    task = player.task("delegates", "uses no tool", "cannot start")
    request = {"agent": PROGRAM}
    rows, data = rollout([task], 3, "--use-session-server", version, request=request, backend=backend)

    sampled = {"delegates": DELEGATED_ROWS, "uses no tool": [TITLE, DONE]}
    takes_all = (version, backend) == ("v2", "megatron")
    played = sampled if takes_all else {"delegates": [DELEGATED], "uses no tool": [DONE]}
    assert sorted(ids for _, ids, _ in rows) == sorted([[], *played["delegates"], *played["uses no tool"]])
    for at, (sample, _, advantages) in enumerate(rows):
        script = script_of(sample, player)
        np.testing.assert_allclose(advantages, standardized(script == "delegates", [1, 0]), atol=1e-5)
        # miles's loss divides a sample by this.
        assert data["rollout_mask_sums"][at] == sum(map(len, played.get(script, [])))
    assert len(set(data["rollout_ids"])) == 3
    shares = [1 - sum(map(len, played[script])) / sum(map(len, sampled[script])) for script in played]
    assert data["logged"]["trialflow/untrained_token_share"] == pytest.approx(np.mean(shares))
    assert "rollout/truncated_ratio" in data["logged"]


def test_an_interrupted_first_reply_that_stays_in_the_tree_does_not_train(rollout, player):
    task = player.task("is interrupted at once", "misses")
    rows, _ = rollout([task], 2, "--use-session-server", "v2", backend="megatron")

    assert sorted(ids for _, ids, _ in rows) == sorted([[*EDIT, *MISSED], MISSED])


def test_the_abort_hook_cancels_the_groups_that_are_not_needed(rollout, player, client, id):
    tasks = [player.task("cannot start", "fails"), player.task("solves", "misses")]
    tasks.append(player.task("never replies", "never replies"))
    rows, _ = rollout(tasks, 2, kept=1, request={"agent": {"actions": "text"}, "labels": {"test": id}})

    assert sorted(tokens for _, tokens, _ in rows) == sorted([SOLVED, MISSED])
    surplus = [trial.id for trial in client.list_trials({"test": id}) if trial.task == tasks[2]]
    assert [client.wait(trial).status for trial in surplus] == ["aborted", "aborted"]


def test_a_missing_task_ends_the_run(rollout):
    with pytest.raises(TrialflowError, match="nowhere"):
        rollout(["nowhere"], 2)


def test_a_rows_own_inputs_reach_its_trial(rollout, player, client):
    task = player.task("solves", "misses")
    rows, data = rollout([task], 2, "--use-session-server", "v1", from_row=["prompt", "metadata"])

    asked = client.request(rows[0][0].metadata["trialflow"]["id"])["request"]
    assert (asked["instruction"], asked["metadata"]["instance_id"]) == (player.own_prompt(), task)
    assert sorted(data["raw_reward"]) == [0, 1]
