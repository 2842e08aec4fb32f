"""miles's own argument parser, rollout loop and session server, judged on its final training data."""

import asyncio
import contextlib
import json
import sys

import numpy as np
import pytest
import torch
from documented import arguments_in, block_in
from miles.backends.training_utils.cp_utils import assemble_log_prob_from_cp
from miles.rollout.base_types import RolloutFnConstructorInput, RolloutFnEvalInput, RolloutFnTrainInput
from miles.rollout.data_source import RolloutDataSourceWithBuffer
from miles.rollout.inference_rollout.inference_rollout_common import InferenceRolloutFn
from miles.rollout.session.server import SessionServer
from miles.utils import http_utils
from miles.utils.arguments import parse_args
from miles.utils.test_utils.uvicorn_thread_server import UvicornThreadServer
from miles_router import Router
from miles_training import advantages_of, final_rows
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
    expected_credit,
    expected_program_credit,
    routing,
    standardized,
)
from support import TOKEN
from transformers import LlamaConfig

from trialflow import TrialflowError

STRENGTH = 0.2
CREDIT = {"utility": "reward", "lambda": STRENGTH}
TEXT_AGENT = {"agent": {"actions": "text"}, "limits": {"agent_timeout_sec": 10}}
CREDIT_FLAGS = ["--use-opd", *arguments_in("miles.md", "--use-opd")]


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

    def rollout(tasks, size, *more, kept=None, request=TEXT_AGENT, backend="fsdp", from_row=(), mode=None):
        kept = kept or len(tasks)
        rows = [{"prompt": player.own_prompt(), "metadata": {"instance_id": task}} for task in tasks]
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {"trialflow": {"url": deployment.url, "request": request, "from_row": from_row}}
        if mode:
            settings["trialflow"] |= {"credit_mode": mode, "request": {"credit": CREDIT, **request}}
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
            if args.eval_datasets:
                return asyncio.run(function(RolloutFnEvalInput(rollout_id=0))).data
            return final_rows(args, asyncio.run(function(RolloutFnTrainInput(rollout_id=0))).samples)
        finally:
            sessions.stop()

    return rollout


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


def credit_shares(data):
    return [data["logged"][f"trialflow/{name}"] for name in ("credited", "credit_lost")]


@pytest.mark.parametrize(("version", "mode"), [("v1", "localized"), ("v2", "localized"), ("v2", "broadcast")])
def test_credit_moves_exactly_its_tokens(rollout, player, version, mode):
    task = player.task("fails", "solves", "misses", "is interrupted", "is interrupted at once", "rambles")
    flags = [*CREDIT_FLAGS, "--opd-kl-coef", "0.25", "--use-session-server", version]
    rows, data = rollout([task], 6, *flags, mode=mode)

    assert len(rows) == 6
    for sample, tokens, advantages in rows:
        script, credit = script_of(sample, player), np.zeros(len(tokens))
        if script == "solves" or (mode == "broadcast" and script != "misses"):
            credit = expected_credit(len(tokens), mode, STRENGTH)
        elif script not in ("misses", "fails"):
            credit[: len(EDIT)] = STRENGTH * len(tokens) / len(EDIT)
        base = standardized(script != "misses", [1, 0, 1, 1, 1])
        np.testing.assert_allclose(advantages, base + credit, atol=1e-5)
    assert credit_shares(data) == [4 / 6, 0]


def test_credit_survives_context_parallelism_and_is_whitened_with_the_rest(rollout, player, tmp_path):
    rows, data = rollout([player.task("solves", "misses")], 2, *CREDIT_FLAGS, mode="localized")
    args = data["args"]
    whole = advantages_of(args, data)
    ranks = [advantages_of(args, data, rank, 2) for rank in range(2)]
    for at, (sample, _, _) in enumerate(rows):
        parts = {rank: values[at] for rank, values in enumerate(ranks)}
        joined = assemble_log_prob_from_cp(parts, len(sample.tokens), sample.response_length, 2)
        np.testing.assert_array_equal(joined, whole[at])

    args.normalize_advantages = True
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        whitened = torch.cat(advantages_of(args, data))[np.concatenate(data["loss_masks"]) > 0]
    finally:
        torch.distributed.destroy_process_group()
    plain = np.concatenate([advantages for _, _, advantages in rows])
    assert len(set(plain)) == 3
    np.testing.assert_allclose(whitened, standardized(plain, plain), atol=1e-4)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_what_is_left_of_a_cut_block_keeps_its_share(rollout, player, router, version):
    flags = [*CREDIT_FLAGS, "--use-session-server", version]
    rollout([player.task("solves")], 1, *flags, mode="localized")
    limit = len(router.asked[1]["input_ids"]) + 5
    task = player.task("solves")
    [(_, tokens, advantages)], _ = rollout([task], 1, *flags, "--max-seq-len", str(limit), mode="localized")

    assert tokens[-5:] == EDIT[:5]
    # A group of one has no advantage but its credit.
    expected = np.pad(np.full(5, STRENGTH * len(tokens) / len(EDIT)), (len(tokens) - 5, 0))
    np.testing.assert_allclose(advantages, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("version", "backend", "mode"),
    [
        ("v1", "megatron", "localized"),
        ("v2", "fsdp", "localized"),
        ("v2", "megatron", "localized"),
        ("v2", "megatron", "broadcast"),
    ],
)
def test_a_programs_samples_share_one_credit(rollout, player, version, backend, mode):
    flags = [*CREDIT_FLAGS, "--use-session-server", version]
    task = player.task("delegates")
    rows, data = rollout([task], 1, *flags, request={"agent": PROGRAM}, backend=backend, mode=mode)

    assert len(rows) == (4 if (version, backend) == ("v2", "megatron") else 1)
    total = sum(len(tokens) for _, tokens, _ in rows)
    for _, tokens, advantages in rows:
        expected = expected_program_credit(tokens, total, mode, STRENGTH)
        np.testing.assert_allclose(advantages, expected, atol=1e-5)
    assert credit_shares(data) == [1, 0]


def test_credit_that_cannot_be_placed_is_counted_and_the_reward_stands(rollout, player, router):
    router.miscount = 1
    rows, data = rollout([player.task("solves", "misses")], 2, *CREDIT_FLAGS, mode="localized")

    for _, tokens, advantages in rows:
        np.testing.assert_allclose(advantages, standardized(tokens == SOLVED, [1, 0]), atol=1e-5)
    assert credit_shares(data) == [0, 0.5]


def remove_all(args, groups):
    for group in groups:
        for sample in group:
            sample.remove_sample = True


def test_a_sample_that_a_later_filter_removes_has_no_credit(rollout, player):
    flags = [*CREDIT_FLAGS, "--rollout-sample-filter-path", f"{__name__}.remove_all"]
    _, data = rollout([player.task("solves")], 1, *flags, mode="broadcast")

    assert not np.any(data["opd_reverse_kl"])
    assert credit_shares(data) == [0, 1]


def test_without_a_mode_credit_is_only_reported(rollout, player):
    [(sample, _, advantages)], data = rollout(
        [player.task("solves")], 1, request=TEXT_AGENT | {"credit": CREDIT}
    )

    assert sample.metadata["trialflow"]["credit"]["status"] == "ok"
    assert not advantages.any()
    assert "opd_reverse_kl" not in data
    assert "trialflow/credited" not in data["logged"]


def test_evaluation_asks_for_no_credit(rollout, player, tmp_path):
    flags = [*CREDIT_FLAGS, "--eval-prompt-data", "held", f"{tmp_path}/rows.jsonl"]
    [sample] = rollout([player.task("solves")], 1, *flags, mode="localized")["held"]["samples"]

    assert (sample.reward, sample.metadata["trialflow"]["credit"]) == (1, None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "needs these arguments: --use-opd"),
        (CREDIT_FLAGS[:3], "needs these arguments: --use-opd"),
        ([*CREDIT_FLAGS, "--opd-kl-coef", "0"], "would drop the credit"),
        ([*CREDIT_FLAGS[:4], "miles.rollout.on_policy_distillation.post_process_rewards"], "a teacher"),
    ],
)
def test_arguments_that_would_lose_the_credit_end_the_run(rollout, player, flags, cause):
    with pytest.raises(TrialflowError, match=cause):
        rollout([player.task("solves")], 1, *flags, mode="localized")
