"""SkyRL's own inference client, validators and trainer steps, judged on its final training batch."""

import asyncio
import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from documented import arguments_in
from player import (
    DELEGATED,
    DELEGATED_ROWS,
    DONE,
    EDIT,
    MISSED,
    PROGRAM,
    ROUTING,
    SOLVED,
    TITLE,
    Refusal,
    expected_credit,
    expected_program_credit,
    routing,
    standardized,
)
from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.backends.skyrl_train.inference_servers.generate_wire import pack_routed_experts
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer
from skyrl.train.generators.utils import concatenate_generator_outputs, prepare_generator_input
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils import validate_cfg
from support import TOKEN, Server
from transformers import PreTrainedTokenizerFast

from trialflow import NotFoundError
from trialflow.skyrl import TrialConfig, TrialExperiment, TrialGenerator

STRENGTH = 0.2
STEP_WISE = "generator.step_wise_trajectories=true"
UNTRAINED = "trialflow/untrained_token_share"
AS_PROGRAM = [
    f"trialflow.request.agent={json.dumps(PROGRAM)}",
    "trialflow.request.limits.agent_timeout_sec=100",
]


class Router(Server):
    def __init__(self, player):
        self.asked, self.finished = [], []
        self._player = player
        super().__init__(self._answer)

    def _answer(self, _method, path, headers, body):
        if path.startswith("/finish_session"):
            self.finished.append(path.partition("=")[2])
            return 200, {}
        asked = json.loads(body)
        self.asked.append(asked)
        prompt, limit = asked["token_ids"], asked["sampling_params"]["max_tokens"]
        try:
            ids, finish_reason = self._player.reply(headers["x-session-id"], prompt, limit)
        except Refusal:
            return 401, {"error": {"message": "scripted"}}
        choice = {
            "token_ids": ids,
            "finish_reason": finish_reason,
            "logprobs": {"content": [{"logprob": -0.5} for _ in ids]},
            "routed_experts": pack_routed_experts(routing(len(prompt) + len(ids) - 1)),
        }
        return 200, {"choices": [choice]}


@pytest.fixture
def router(player):
    with contextlib.closing(Router(player)) as router:
        yield router


@pytest.fixture
def setup(deployment, router, monkeypatch):
    """The documented command's settings, on a small scale."""
    monkeypatch.setenv("TRIALFLOW_TOKEN", TOKEN)

    def setup(groups, size, *overrides):
        cfg = TrialConfig.from_cli_overrides(
            [
                *arguments_in("skyrl.md", "python -m trialflow.skyrl"),
                f"trialflow.url={deployment.url}",
                "trialflow.request.policy.tokenizer=tiny",
                *([] if AS_PROGRAM[0] in overrides else ["trialflow.request.agent.actions=text"]),
                "trialflow.request.limits.agent_timeout_sec=10",
                f"generator.n_samples_per_prompt={size}",
                f"trainer.train_batch_size={groups}",
                f"trainer.policy_mini_batch_size={groups}",
                "trainer.enable_ray_gpu_monitor=false",
                "generator.inference_engine.enable_ray_prometheus_stats=false",
                *overrides,
            ]
        )
        tokenizer = PreTrainedTokenizerFast.from_pretrained(
            deployment.folder / "tokenizers/tiny", pad_token="<|endoftext|>"
        )
        engine = RemoteInferenceClient(
            proxy_url=router.url,
            server_urls=[router.url],
            data_parallel_size=1,
            tokenizer=tokenizer,
            enable_return_routed_experts=cfg.generator.inference_engine.enable_return_routed_experts,
        )
        # Its constructor reserves GPUs.
        experiment = TrialExperiment.__new__(TrialExperiment)
        parts = {
            "cfg": cfg,
            "tracker": None,
            "tokenizer": tokenizer,
            "train_dataset": None,
            "inference_engine_client": engine,
            "generator": experiment.get_generator(cfg, tokenizer, engine),
        }
        return experiment.get_trainer(**parts), parts

    return setup


def generate(trainer, tasks, phase="train", prompt=()):
    generator = trainer.cfg.generator
    rows = [
        {"prompt": list(prompt), "env_class": None, "env_extras": {"task": task}, "uid": str(uid)}
        for uid, task in enumerate(tasks)
    ]
    sampling = get_sampling_params_for_backend("vllm", generator.sampling_params)
    asked, uids = prepare_generator_input(rows, generator.n_samples_per_prompt, sampling, "", phase, 7)

    async def run():
        async with trainer.inference_engine_client:
            return await trainer.generate(asked)

    output = asyncio.run(run())
    if generator.step_wise_trajectories:
        uids = [id.instance_id for id in output["trajectory_ids"]]
    return output, uids


def train_batch(trainer, output, uids):
    """The steps of `train` between generation and the update. Five ranks make it pad the batch."""
    trainer.dispatch = SimpleNamespace(get_lcm_dp_size=lambda: 5)
    data = trainer.convert_to_training_input(*trainer.postprocess_generator_output(dict(output), uids))
    data["values"] = None
    return trainer.compute_advantages_and_returns(data)


def rows_of(data, output, player):
    """(script, trained ids, their advantages) for each row."""
    width = data["loss_mask"].shape[1]
    return [
        (player.script_of[trial["id"]], ids[-width:][mask > 0].tolist(), advantages[mask > 0].numpy())
        for trial, ids, mask, advantages in zip(
            output["trialflow"], data["sequences"], data["loss_mask"], data["advantages"], strict=False
        )
    ]


def test_scored_trials_train_and_the_rest_move_nothing(setup, player, router, client):
    groups = [
        ["solves", "misses", "times out", "fails", "is aborted", "cannot start"],
        ["solves", "solves", "solves", "solves", "solves", "fails"],
        ["solves", *["cannot start"] * 5],
        ["cannot start"] * 6,
    ]
    tasks = [player.task(*scripts) for scripts in groups]
    routed = "generator.inference_engine.enable_return_routed_experts=true"
    trainer, parts = setup(4, 6, routed, f"trialflow.request.policy.routed_experts={json.dumps(ROUTING)}")
    output, uids = generate(trainer, tasks)
    data = train_batch(trainer, output, uids)
    rows = rows_of(data, output, player)

    ids = [trial["id"] for trial in output["trialflow"]]
    assert [client.get(id).task for id in ids] == [task for task in tasks for _ in range(6)]
    assert sorted(router.finished) == sorted(ids)
    trained = {"solves": SOLVED, "misses": MISSED, "times out": EDIT}
    for at, (script, tokens, advantages) in enumerate(rows):
        assert tokens == trained.get(script, [])
        expected = standardized(script != "misses", [1, 0, 1]) if at < 6 else 0
        np.testing.assert_allclose(advantages, expected, atol=1e-5)
        if tokens:
            length = len(output["prompt_token_ids"][at]) + len(output["response_ids"][at])
            np.testing.assert_array_equal(output["rollout_expert_indices"][at], routing(length - 1))
        else:
            assert not data["advantages"][at].any()
    assert not data["loss_mask"][len(rows) :].any()
    assert (data["rollout_logprobs"][data["loss_mask"] > 0] == -0.5).all()
    assert trainer.all_metrics["trialflow/avg_scored"] == pytest.approx(9 / 24)

    # SkyRL's own trainer has the right means, and only a smaller spread.
    stock = rows_of(train_batch(RayPPOTrainer(**parts), output, uids), output, player)
    for at, (script, _, advantages) in enumerate(stock):
        expected = standardized(script != "misses", [1, 0, 1, *[2 / 3] * 3]) if at < 6 else 0
        np.testing.assert_allclose(advantages, expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["localized", "broadcast"])
def test_credit_moves_exactly_its_tokens(setup, player, client, mode):
    credit = json.dumps({"utility": "reward", "lambda": STRENGTH})
    trainer, _ = setup(2, 2, f"trialflow.request.credit={credit}", f"trialflow.credit_mode={mode}")
    # The longer row pushes the credited one to the right, and the join is what dynamic sampling does.
    first, _ = generate(trainer, [player.task("solves", "misses")])
    second, _ = generate(trainer, [player.task("rambles", "cannot start")])
    output = concatenate_generator_outputs([first, second])
    rows = rows_of(train_batch(trainer, output, ["a", "a", "b", "b"]), output, player)

    by_script = {script: advantages for script, _, advantages in rows}
    expected = standardized(1, [1, 0]) + expected_credit(len(SOLVED), mode, STRENGTH)
    np.testing.assert_allclose(by_script["solves"], expected, atol=1e-5)
    np.testing.assert_allclose(by_script["misses"], standardized(0, [1, 0]), atol=1e-5)


def test_an_interrupted_reply_goes_on_and_an_overlong_one_is_filtered(setup, player, router):
    options = ["generator.apply_overlong_filtering=true", "trainer.algorithm.max_seq_len=2000"]
    trainer, _ = setup(1, 2, *options, "generator.sampling_params.temperature=0.7")
    output, uids = generate(trainer, [player.task("is interrupted", "rambles")])
    rows = rows_of(train_batch(trainer, output, uids), output, player)

    assert {script: ids for script, ids, _ in rows} == {
        "is interrupted": [*EDIT, *b"Hm, ", *MISSED],
        "rambles": [],
    }
    assert output["rewards"] == [1, 1]
    pairs = zip(output["prompt_token_ids"], output["response_ids"], strict=True)
    assert max(len(prompt) + len(response) for prompt, response in pairs) == 2000
    assert {asked["sampling_params"]["temperature"] for asked in router.asked} == {0.7}
    assert all(asked["cache_salt"].endswith(":0") for asked in router.asked)


@pytest.mark.parametrize("mode", ["localized", "broadcast"])
def test_step_wise_a_program_trains_every_sequence_with_one_trials_weight(setup, player, mode):
    options = [
        f"trialflow.request.credit={json.dumps({'utility': 'reward', 'lambda': STRENGTH})}",
        f"trialflow.credit_mode={mode}",
        f"trialflow.request.policy.routed_experts={json.dumps(ROUTING)}",
        "generator.inference_engine.enable_return_routed_experts=true",
    ]
    trainer, _ = setup(2, 3, *AS_PROGRAM, STEP_WISE, *options)
    groups = [["delegates", "uses no tool", "cannot start"], ["delegates", "cannot start", "cannot start"]]
    output, uids = generate(trainer, [player.task(*scripts) for scripts in groups])
    data = train_batch(trainer, output, uids)
    rows = rows_of(data, output, player)

    played = {"delegates": DELEGATED_ROWS, "uses no tool": [TITLE, DONE], "cannot start": [[]]}
    assert sorted(ids for _, ids, _ in rows) == sorted(
        ids for scripts in groups for script in scripts for ids in played[script]
    )
    totals = {script: sum(map(len, each)) for script, each in played.items()}
    for uid, (script, ids, advantages) in zip(uids, rows, strict=True):
        expected = standardized(script == "delegates", [1, 0]) if uid == "0" else 0
        if script == "delegates":
            expected += expected_program_credit(ids, totals[script], mode, STRENGTH)
        np.testing.assert_allclose(advantages, expected, atol=1e-5)
    assert (trainer.all_metrics[UNTRAINED], trainer.all_metrics["trialflow/avg_scored"]) == (0, 0.5)

    # What SkyRL would divide a token's advantage by, if each of the 6 trials were one row.
    algorithm, unreduced = trainer.cfg.trainer.algorithm, data["advantages"]
    divisors = {
        "token_mean": lambda _: 2 * totals["delegates"] + totals["uses no tool"],
        "sequence_mean": lambda script: 6 * totals[script],
        "seq_mean_token_sum_norm": lambda _: 6 * algorithm.max_seq_len,
    }
    for algorithm.loss_reduction, divisor in divisors.items():
        data["advantages"] = unreduced
        reduced = trainer._normalize_advantages(data, data.metadata["policy_mini_batch_boundaries"])
        for (script, _, before), (*_, after) in zip(rows, rows_of(reduced, output, player), strict=True):
            np.testing.assert_allclose(after * divisor(script), before, atol=1e-5)


def test_otherwise_its_main_sequence_trains_and_the_default_of_one_turn_does_not_end_it(setup, player):
    trainer, _ = setup(1, 2, *AS_PROGRAM, "generator.max_turns=1")
    output, uids = generate(trainer, [player.task("delegates", "uses no tool")])
    rows = rows_of(train_batch(trainer, output, uids), output, player)

    assert {script: ids for script, ids, _ in rows} == {"delegates": DELEGATED, "uses no tool": DONE}
    shares = [1 - len(DELEGATED) / sum(map(len, DELEGATED_ROWS)), len(TITLE) / len(TITLE + DONE)]
    assert trainer.all_metrics[UNTRAINED] == pytest.approx(np.mean(shares))


def test_a_missing_task_ends_the_run_and_leaves_no_trial(setup, player, client):
    trainer, _ = setup(2, 1, "trialflow.request.labels={test: missing}")
    with pytest.raises(NotFoundError, match="nowhere"):
        generate(trainer, [player.task("never replies"), "nowhere"])
    assert {client.wait(trial.id).status for trial in client.list_trials({"test": "missing"})} <= {"aborted"}


def test_the_documented_command_passes_validation_and_picks_the_asynchronous_trainer(setup):
    for more in ([STEP_WISE], []):
        _, parts = setup(8, 8, "trainer.logger=console", *more)
        validate_cfg(parts["cfg"])

    options = ["enabled=true", "num_parallel_generation_workers=8"]
    cfg = TrialConfig.from_cli_overrides([f"trainer.fully_async.{each}" for each in options])
    with mock.patch.object(FullyAsyncRayPPOTrainer, "__init__", return_value=None):
        trainer = TrialExperiment.__new__(TrialExperiment).get_trainer(**parts | {"cfg": cfg})
    assert isinstance(trainer, FullyAsyncRayPPOTrainer)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generator.merge_stepwise_output=true", "merge_stepwise_output=false"),
        (f"{STEP_WISE} trainer.algorithm.dynamic_sampling.type=filter", "takes each row for a trial"),
        ("generator.inference_engine.enable_return_routed_experts=true", "policy.routed_experts"),
        ("trialflow.ulr=x", "no setting trialflow.ulr"),
    ],
)
def test_settings_that_cannot_work_are_refused(override, message):
    with pytest.raises(ValueError, match=message):
        TrialGenerator(TrialConfig.from_cli_overrides(override.split()), None, None)


def test_a_rows_own_prompt_reaches_its_trial(setup, player, client):
    trainer, _ = setup(1, 2, "trialflow.from_row=[prompt]")
    task = player.task("solves", "misses")
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": player.own_prompt()}]
    output, _ = generate(trainer, [task], prompt=prompt)

    asked = client.request(output["trialflow"][0]["id"])["request"]
    assert [asked["system_prompt"], asked["instruction"]] == [message["content"] for message in prompt]
    assert sorted(output["rewards"]) == [0, 1]
