"""verl's V1 path on Ray: its dataset, agent loop worker, balancer, queue, replay buffer and advantages."""

import contextlib
import json
import time
import uuid
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import pytest
import ray
import torch
import transfer_queue as tq
from documented import arguments_in, block_in
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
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
    Player,
    Refusal,
    expected_credit,
    expected_program_credit,
    routing,
    standardized,
)
from support import TOKEN, Server
from transformers import LlamaConfig
from verl.trainer.ppo.core_algos import agg_loss
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls
from verl.workers.rollout import llm_server
from verl.workers.rollout.replica import TokenOutput

from trialflow import Client
from trialflow.verl import with_credit
from trialflow.verl._rows import ADDS_CREDIT, why_one_row

STRENGTH = 0.2
STEP = 5
TEXT_AGENT = {"agent": {"actions": "text"}, "limits": {"agent_timeout_sec": 15}}
CREDIT = {**TEXT_AGENT, "credit": {"utility": "reward", "lambda": STRENGTH}}
LOOPS = {
    "trialflow": {"request": TEXT_AGENT},
    "localized": {"request": CREDIT},
    "broadcast": {"request": CREDIT, "credit_mode": "broadcast"},
    "rows": {"request": TEXT_AGENT, "from_row": ["prompt", "metadata"]},
    "tools": {"request": {**TEXT_AGENT, "agent": {"name": "tool"}}},
    "program": {
        "request": {**CREDIT, "agent": PROGRAM, "limits": {"agent_timeout_sec": 120}},
        "credit_mode": "broadcast",
    },
}


@ray.remote(num_cpus=0)
class Replica(llm_server.GlobalRequestLoadBalancer):
    """In place of verl's vLLM server, and its own balancer to save a process. The test plays the script."""

    def __init__(self, url):
        super().__init__({"replica": ray.get_runtime_context().current_actor})
        self._url = url

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        asked = {"trial": request_id, "ids": prompt_ids, "sampling": sampling_params}
        async with httpx.AsyncClient(timeout=None, trust_env=False) as http:
            reply = (await http.post(self._url, json=asked)).json()
        if reply is None:
            raise ValueError("scripted")
        return TokenOutput(
            token_ids=reply["ids"],
            log_probs=[-0.5] * len(reply["ids"]),
            routed_experts=np.array(reply["routing"], dtype=np.int32),
            stop_reason="aborted" if reply["finish"] == "abort" else "completed",
            extra_fields={"global_steps": reply["version"]},
        )


@dataclass
class Row:
    task: str
    script: str | None
    trained: list
    advantages: np.ndarray
    fields: dict
    tag: dict


class Actor:
    """In place of the GPU workers. It keeps the mini-batches that they would train on."""

    def __init__(self):
        self._dispatch_info = {"actor": [0]}

    def update_actor(self, batch):
        size, self.divisor = batch.extra_info["mini_batch_size"], batch.extra_info["global_batch_size"]
        self.mini_batches = [batch.tags[at : at + size] for at in range(0, len(batch), size)]
        return {"metrics": {"mfu": [0.0]}}


class Rig:
    def __init__(self, deployment, client, folder):
        self.player = Player(deployment, client)
        self.asked, self._generating = [], []
        self._client, self._folder = client, folder
        self._server = Server(self._answer)
        model = deployment.folder / "tokenizers/tiny"
        LlamaConfig(vocab_size=300, architectures=["LlamaForCausalLM"]).save_pretrained(model)
        (documented,) = OmegaConf.create(block_in("verl.md", "_target_"))
        common = {
            "url": deployment.url,
            "request": {"policy": {"tokenizer": "tiny", "routed_experts": ROUTING}},
        }
        loops = [
            OmegaConf.merge(documented, {"trialflow": common}, {"name": name, "trialflow": settings})
            for name, settings in LOOPS.items()
        ]
        OmegaConf.save(OmegaConf.create(loops), folder / "loops.yaml")
        self._overrides = [
            *arguments_in("verl.md", "python -m trialflow.verl"),
            f"actor_rollout_ref.model.path={model}",
            f"actor_rollout_ref.rollout.agent.agent_loop_config_path={folder}/loops.yaml",
            "actor_rollout_ref.rollout.agent.num_workers=1",
            "actor_rollout_ref.rollout.name=vllm",
            "actor_rollout_ref.rollout.enable_rollout_routing_replay=true",
            # The replica then sees the trial's id.
            "actor_rollout_ref.rollout.full_determinism=true",
            "actor_rollout_ref.rollout.temperature=0.7",
            "data.max_response_length=1000",
            "data.dataloader_num_workers=0",
            "data.filter_overlong_prompts=false",
            "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
        ]
        config = with_credit(get_trainer_cls("sync"))(self._config()).config
        self._replica = Replica.remote(self._server.url)
        tq.init(config.transfer_queue)
        self._manager = self.manager_for(config)
        # Its start is not to be charged to the first trial.
        ray.get(self._replica.get_status.remote())

    def manager_for(self, config):
        client = llm_server.LLMServerClient(config, self._replica)
        return AgentLoopManagerTQ.create(config=config, llm_client=client)

    def step(self, rows, *overrides, credit=False, own_workers=False, updates=False):
        """`rows` are (scripts, more columns). Gives the final rows, and verl's metrics."""
        path = self._folder / f"{uuid.uuid4()}.parquet"
        pd.DataFrame(
            {
                "extra_info": {"task": self.player.task(*scripts), **more.get("extra_info", {})},
                "prompt": [{"role": "user", "content": self.player.own_prompt()}],
                "agent_name": more.get("agent_name", "trialflow"),
                "__rollout_n__": len(scripts),
            }
            for scripts, more in rows
        ).to_parquet(path)
        files = [f"data.train_files={path}", f"data.val_files={path}", f"data.train_batch_size={len(rows)}"]
        config = self._config(*files, *overrides)
        trainer_class = get_trainer_cls(config.trainer.v1.trainer_mode)
        trainer = (with_credit(trainer_class) if credit else trainer_class)(config)
        # What `init` and `fit` do, less the workers that need a GPU.
        trainer._init_tokenizer()
        trainer._init_dataloader()
        self.tokenizer = trainer.tokenizer
        trainer.agent_loop_manager = self.manager_for(config) if own_workers else self._manager
        trainer.global_steps = STEP
        trainer.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: 1)
        trainer._add_prompts_to_generate(len(rows))
        batch, metrics = trainer.replay_buffer.sample(STEP, "train", len(rows))
        assert not self._generating, "verl would now put a busy engine to sleep"
        if updates:
            trainer.actor_rollout_wg = self.actor = Actor()
            batch = trainer._balance_batch(batch, metrics=metrics)
        else:
            batch = upsample_batch_to_divisible_size(batch, len(batch) + 2, trainer.tokenizer.eos_token_id)
        place = {"keys": batch.keys, "partition_id": "train"}
        logprobs = tq.kv_batch_get(**place, select_fields=["rollout_log_probs"])
        tq.kv_batch_put(**place, fields=logprobs.rename_key_("rollout_log_probs", "old_log_probs"))
        batch = trainer._compute_advantage(batch, metrics)
        if updates:
            trainer._update_actor(batch, metrics=metrics)
        trainer._compute_metrics(batch, metrics, {"step": 1.0}, STEP, 0)
        final = [self._row(key, tag) for key, tag in zip(batch.keys, batch.tags, strict=True)]
        tq.kv_clear(keys=batch.keys, partition_id="train")
        return [row for row in final if not row.tag.get("is_padding")], metrics

    def close(self):
        self._server.close()
        tq.close()

    def _config(self, *overrides):
        with initialize_config_module("verl.trainer.config", version_base=None):
            return compose("ppo_trainer", [*self._overrides, *overrides])

    def _row(self, key, tag):
        data = tq.kv_batch_get(keys=[key], partition_id="train")[0]
        mask, script = (
            data["response_mask"] > 0,
            self.player.script_of.get(data["extra_fields"]["trialflow"]["id"]),
        )
        trained, advantages = data["responses"][mask].tolist(), data["advantages"][mask].numpy()
        return Row(data["extra_info"]["task"], script, trained, advantages, data, tag)

    def _answer(self, _method, _path, _headers, body):
        asked = json.loads(body)
        self.asked.append(asked)
        if asked["trial"] in self._generating:
            # As vLLM refuses an id that is in use.
            return 200, None
        self._generating.append(asked["trial"])
        trial = asked["trial"].partition("+")[0]
        try:
            ids, finish = self.player.reply(trial, asked["ids"], asked["sampling"]["max_tokens"])
        except Refusal:
            # An engine goes on with a generation that its trial has left.
            time.sleep(5 if self.player.script_of[trial] == "times out" else 0)
            return 200, None
        finally:
            self._generating.remove(asked["trial"])
        # The weights change at the interruption.
        version = STEP if asked["ids"][-4:] == list(b"Hm, ") else STEP - 1
        rows = routing(len(asked["ids"]) + len(ids) - 1).tolist()
        return 200, {"ids": ids, "finish": finish, "routing": rows, "version": version}


@pytest.fixture(scope="module")
def rig(deployment, tmp_path_factory):
    variables = {"TRIALFLOW_TOKEN": TOKEN, "AGENT_TRIAL_TIMEOUT": "300", "TRANSFER_QUEUE_ENABLE": "1"}
    ray.init(num_cpus=4, include_dashboard=False, runtime_env={"env_vars": variables})
    try:
        client = Client(deployment.url, token=TOKEN)
        with contextlib.closing(Rig(deployment, client, tmp_path_factory.mktemp("verl"))) as rig:
            yield rig
    finally:
        ray.shutdown()


def test_scored_trials_train_and_the_rest_move_nothing(rig):
    groups = [
        ["solves", "misses", "times out", "fails", "is aborted", "cannot start"],
        ["solves", "solves", "solves", "fails"],
        ["solves", "fails", "cannot start"],
        ["cannot start", "cannot start"],
    ]
    rows, _ = rig.step([(scripts, {}) for scripts in groups])

    mixed, uniform, lone = (
        [row for row in rows if row.task == task] for task in sorted({r.task for r in rows})
    )
    assert {row.script: row.trained for row in mixed} == {
        "solves": SOLVED,
        "misses": MISSED,
        "times out": EDIT,
    }
    for row in mixed:
        np.testing.assert_allclose(row.advantages, standardized(row.script != "misses", [1, 0, 1]), atol=1e-5)
    assert [row.trained for row in uniform] == [SOLVED] * 3
    assert sorted(row.trained for row in lone) == [[], SOLVED]
    assert not any(row.advantages.any() for row in uniform + lone)
    for row in mixed:
        experts = row.fields["routed_experts"].numpy()
        np.testing.assert_array_equal(experts[:-1], routing(len(row.fields["input_ids"]) - 1))
        assert (row.fields["rollout_log_probs"] == -0.5 * row.fields["response_mask"]).all()
    assert {asked["sampling"]["temperature"] for asked in rig.asked} == {0.7}


def test_the_asynchronous_buffer_keeps_a_group_that_lost_a_trial(rig):
    rows, metrics = rig.step([(["solves", "misses", "fails"], {})], "trainer.v1.trainer_mode=colocate_async")

    assert {row.script: row.trained for row in rows} == {"solves": SOLVED, "misses": MISSED}
    assert not any("evicted" in name for name in metrics)


def test_credit_moves_exactly_its_tokens(rig):
    modes = ["localized", "broadcast"]
    groups = [(["solves", "misses", "fails"], {"agent_name": mode}) for mode in modes]
    rows, metrics = rig.step(groups, credit=True)

    assert sorted(row.script for row in rows) == ["misses", "misses", "solves", "solves"]
    for row in rows:
        expected = standardized(row.script == "solves", [1, 0])
        if row.script == "solves":
            expected += expected_credit(len(SOLVED), modes[row.task != min(r.task for r in rows)], STRENGTH)
        np.testing.assert_allclose(row.advantages, expected, atol=1e-5)
    assert metrics["trialflow/credited"] == 0.5


def test_an_interrupted_reply_spans_versions_and_a_long_one_fills_the_budget(rig, client):
    rows, _ = rig.step([(["is interrupted", "rambles"], {})])

    interrupted, long = sorted(rows, key=lambda row: row.script)
    assert interrupted.trained == [*EDIT, *b"Hm, ", *MISSED]
    assert (interrupted.tag["min_global_steps"], interrupted.tag["max_global_steps"]) == (STEP - 1, STEP)
    assert (long.tag["response_len"], long.fields["rm_scores"].sum()) == (1000, 1)
    assert long.fields["extra_fields"]["trialflow"]["stop_reason"] == "response_length"


def test_each_row_sees_its_own_tools(rig):
    selections = [["view_file"], ["bash", "edit_file"], None]
    more = [{"agent_name": "tools", "extra_info": {"tool_selection": each}} for each in selections]
    rows, _ = rig.step([(["uses no tool"], each) for each in more])

    def tools_of(row):
        prompt = rig.tokenizer.decode(row.fields["prompts"])
        return [name for name in ("bash", "edit_file", "view_file") if f'"name": "{name}"' in prompt]

    seen = [tools_of(row) for row in sorted(rows, key=lambda row: row.task)]
    assert seen == [["view_file"], ["bash", "edit_file"], ["bash", "edit_file", "view_file"]]


PROGRAMS = [(["delegates", "uses no tool", "cannot start"], {"agent_name": "program"})]
PLAYED = {"delegates": DELEGATED_ROWS, "uses no tool": [TITLE, DONE]}


def program_advantages(row, total):
    base = standardized(row.script == "delegates", [1, 0])
    credit = expected_program_credit(row.trained, total, "broadcast", STRENGTH)
    return base + credit * (row.script == "delegates")


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean"])
def test_a_program_trains_every_sequence_with_one_trials_weight(rig, mode):
    options = ["actor.ppo_mini_batch_size=1", "rollout.n=3", f"actor.loss_agg_mode={mode}"]
    rows, metrics = rig.step(
        PROGRAMS * 2, *(f"actor_rollout_ref.{each}" for each in options), credit=True, updates=True
    )

    assert sorted(row.trained for row in rows) == sorted([*DELEGATED_ROWS, TITLE, DONE] * 2)
    assert (metrics["trialflow/untrained_token_share"], metrics["trialflow/credited"]) == (0, 0.5)
    # Four trials make two updates of three, however many rows they have.
    real = [sum(not tag.get("is_padding") for tag in each) for each in rig.actor.mini_batches]
    assert (real, rig.actor.divisor) == ([6, 6], 3)

    def loss(advantages):
        padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in advantages], True)
        return agg_loss(padded, padded != 0, mode, batch_num_tokens=100, global_batch_size=3).item()

    for script, played in PLAYED.items():
        split = [row for row in rows if row.script == script and row.task == rows[0].task]
        whole = np.concatenate([program_advantages(row, sum(map(len, played))) for row in split])
        assert loss([row.advantages for row in split]) == pytest.approx(loss([whole]), rel=1e-4)
    for row in rows:
        experts = row.fields["routed_experts"].numpy()
        np.testing.assert_array_equal(experts[:-1], routing(len(row.fields["input_ids"]) - 1))


def test_a_last_update_is_not_left_to_the_padding_and_a_long_prompt_is_whole(rig):
    options = ["actor_rollout_ref.actor.ppo_mini_batch_size=1", "actor_rollout_ref.rollout.n=2"]
    groups = [(["delegates", "uses no tool"], PROGRAMS[0][1]), (["uses no tool"] * 2, PROGRAMS[0][1])]
    rows, _ = rig.step(groups, *options, credit=True, updates=True)

    assert [sum(not tag.get("is_padding") for tag in each) for each in rig.actor.mini_batches] == [5, 5]
    longest = max(rows, key=lambda row: row.tag["prompt_len"])
    assert longest.tag["prompt_len"] > rig._config().data.max_prompt_length
    assert rig.tokenizer.decode(longest.fields["prompts"]).count("And this.") == 420


def test_an_estimator_that_counts_rows_gets_only_the_main_sequence(rig):
    rows, metrics = rig.step(PROGRAMS, "algorithm.adv_estimator=rloo", credit=True, own_workers=True)

    assert {row.script: row.trained for row in rows} == {"delegates": DELEGATED, "uses no tool": DONE}
    assert len(rows) == 2
    shares = [1 - len(DELEGATED) / sum(map(len, DELEGATED_ROWS)), len(TITLE) / len(TITLE + DONE)]
    assert metrics["trialflow/untrained_token_share"] == pytest.approx(np.mean(shares))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        (f"{ADDS_CREDIT}=false", "python -m trialflow.verl"),
        ("critic.enable=true", "without a critic"),
        ("distillation.enabled=true", "teacher"),
        ("actor_rollout_ref.actor.policy_loss.loss_mode=geo_mean", "geo_mean"),
    ],
)
def test_the_other_setups_that_count_rows_are_named(rig, override, cause):
    assert cause in why_one_row(rig._config(f"+{ADDS_CREDIT}=true", override))


def test_a_rows_own_inputs_reach_its_trial_only_when_asked_for(rig, client):
    extra = {"extra_info": {"hint": "Look."}}
    rows, _ = rig.step([(["solves"], {"agent_name": "rows", **extra}), (["misses"], extra)])

    asked = {
        row.script: client.request(row.fields["extra_fields"]["trialflow"]["id"])["request"] for row in rows
    }
    assert asked["solves"]["instruction"].startswith("Mine.")
    assert asked["solves"]["metadata"]["hint"] == "Look."
    assert not {"instruction", "metadata"} & asked["misses"].keys()
