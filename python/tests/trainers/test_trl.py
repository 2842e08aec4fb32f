"""A real optimizer step of TRL, judged on the micro-batches that reach its loss."""

import contextlib
import functools
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from datasets import Dataset
from player import DELEGATED, DELEGATED_ROWS, DONE, PROGRAM, TITLE, expected_program_credit
from scripted import SCRIPTS, reply_ids
from support import SOLVE, Server
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

from trialflow.trl import Rollout, SandboxEnvironment, TrialTrainer, trial_reward

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


@dataclass
class Row:
    ids: np.ndarray
    mask: np.ndarray
    advantages: np.ndarray
    gradient: np.ndarray
    """Of the loss, by each token's logprob."""

    @property
    def trained(self):
        return self.ids[self.mask].tolist()


def sampled(*commands):
    return [id for command in commands for id in reply_ids(command)]


def standardized(reward, rewards):
    return (reward - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-4)


@pytest.fixture
def step(deployment, engine, tmp_path):
    """Trains one step on one group. Gives the trainer, and the rows, most trained tokens first."""

    def step(scripts, trainer_class=TrialTrainer, config=None, task="hello", columns=None, **options):
        engine.scripts = list(scripts)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(deployment.folder / "tokenizers/tiny")
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
        settings = {
            "num_generations": len(scripts),
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": len(scripts),
            "max_completion_length": 1000,
            "max_steps": 1,
            "logging_steps": 1,
            "use_cpu": True,
            "bf16": False,
            "save_strategy": "no",
        }
        rows = []

        class Watched(trainer_class):
            def _get_per_token_logps_and_entropies(self, *args, **options):
                output = super()._get_per_token_logps_and_entropies(*args, **options)
                output[0].register_hook(self.record)
                return output

            def compute_loss(self, model, inputs, **options):
                self.batch = inputs
                return super().compute_loss(model, inputs, **options)

            def record(self, gradient):
                ids = self.batch["completion_ids"]
                mask = (self.batch["completion_mask"] * self.batch["tool_mask"]).bool()
                advantages = self.batch["advantages"].reshape(len(ids), -1).expand_as(ids)
                for row in zip(ids, mask, advantages, gradient, strict=True):
                    rows.append(Row(*(tensor.numpy() for tensor in row)))

        dataset = Dataset.from_dict({"prompt": [task]} | (columns or {}))
        args = GRPOConfig(str(tmp_path), **settings | (config or {}))
        trainer = Watched(model, args=args, train_dataset=dataset, processing_class=tokenizer, **options)
        trainer.train()
        assert all(torch.isfinite(weights).all() for weights in model.parameters())
        return trainer, sorted(rows, key=lambda row: -row.mask.sum())

    return step


@pytest.mark.parametrize("subclassed", [True, False], ids=["TrialTrainer", "GRPOTrainer"])
def test_scored_trials_train_and_the_others_move_nothing(step, engine, client, subclassed):
    request = engine.request(limits={"agent_timeout_sec": 20})
    if subclassed:
        trainer, rows = step(SCRIPTS, request=request, client=client)
    else:
        trainer, rows = step(
            SCRIPTS, GRPOTrainer, rollout_func=Rollout(request, client), reward_funcs=trial_reward
        )

    solves, strays, breaks_sandbox, misses, times_out, *empty = rows
    rewards = [1, 0, 1, 0, 0]
    for row, commands, reward in [
        (solves, SCRIPTS["solves"], 1),
        (misses, SCRIPTS["misses"], 0),
        (times_out, [SOLVE], 1),
        # This task's verifier does not read that file.
        (strays, SCRIPTS["breaks the verifier"], 0),
        (breaks_sandbox, SCRIPTS["breaks the sandbox"], 0),
    ]:
        assert row.trained == sampled(*commands)
        np.testing.assert_allclose(row.advantages, standardized(reward, rewards), rtol=1e-5)
        np.testing.assert_array_equal(row.gradient != 0, row.mask)
    assert not solves.mask.all()
    assert [row.mask.any() or row.advantages.any() or row.gradient.any() for row in empty] == [False, False]
    log = trainer.state.log_history[0]
    shares = [log[f"trialflow/{name}"] for name in ("scored", "timed_out", "broke", "failed", "aborted")]
    assert [log["reward"], *shares] == pytest.approx([2 / 5, 5 / 7, 1 / 7, 1 / 7, 1 / 7, 1 / 7])


def test_a_further_reward_does_not_bring_a_failed_trial_into_the_baseline(step, engine, client):
    def bonus(prompts, **_):
        return [5.0] * len(prompts)

    _, rows = step(["solves", "misses", "fails"], reward_funcs=bonus, request=engine.request(), client=client)

    expected = [standardized(6, [6, 5]), standardized(5, [6, 5]), 0]
    assert [row.advantages[0] for row in rows] == pytest.approx(expected)


@pytest.mark.parametrize("scripts", [["fails", "fails"], ["solves", "fails"]], ids=["none", "one"])
def test_a_group_with_too_few_survivors_has_no_gradient(step, engine, client, scripts):
    _, rows = step(scripts, request=engine.request(), client=client)

    assert [row.gradient.any() for row in rows] == [False, False]


@pytest.mark.parametrize("mode", ["localized", "broadcast"])
@pytest.mark.parametrize(
    "config",
    [{}, {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1, "pad_to_multiple_of": 64}],
    ids=["trimmed", "padded"],
)
def test_credit_moves_exactly_its_tokens(step, engine, client, mode, config):
    request = engine.request(credit={"utility": "reward", "lambda": 0.2})

    _, (solves, misses, fails) = step(
        ["solves", "misses", "fails"], config=config, request=request, client=client, credit_mode=mode
    )

    before, block, after = (len(reply_ids(command)) for command in SCRIPTS["solves"])
    total = before + block + after
    # The edit turns a reward of 0 into 1, so D is 1.
    term = {
        "localized": [0] * before + [0.2 * total / block] * block + [0] * after,
        "broadcast": [0.2] * total,
    }
    base = standardized(1, [1, 0])
    np.testing.assert_allclose(solves.advantages[solves.mask] - base, term[mode], atol=1e-6)
    np.testing.assert_allclose(solves.advantages[~solves.mask], base, atol=1e-6)
    np.testing.assert_allclose(misses.advantages, -base, atol=1e-6)
    assert not fails.advantages.any()
    # TRL's default loss is the mean over the batch's trained tokens.
    gradient = -(base + np.array(term[mode])) / (total + misses.mask.sum())
    np.testing.assert_allclose(solves.gradient[solves.mask], gradient, rtol=1e-4)


@pytest.mark.parametrize("mode", ["localized", "broadcast"])
def test_a_program_trains_its_main_sequence_and_the_rest_is_reported(step, player, client, mode):
    def answer(method, _path, headers, body):
        if method == "GET":
            return 404, {}
        ids, _ = player.reply(headers["x-session-id"], json.loads(body)["input_ids"], None)
        sampled = [[-0.5, id, None] for id in ids]
        return 200, {"meta_info": {"finish_reason": {"type": "stop"}, "output_token_logprobs": sampled}}

    scripts = ["delegates", "uses no tool"]
    with contextlib.closing(Server(answer)) as engine:
        request = {
            "agent": PROGRAM,
            "policy": {"api": "sglang", "base_url": engine.url, "model": "tiny"},
            "credit": {"utility": "reward", "lambda": 0.2},
        }
        trainer, (solves, misses) = step(
            scripts, task=player.task(*scripts), request=request, client=client, credit_mode=mode
        )

    assert (solves.trained, misses.trained) == (DELEGATED, DONE)
    expected = standardized(1, [1, 0]) + expected_program_credit(DELEGATED, len(DELEGATED), mode, 0.2)
    np.testing.assert_allclose(solves.gradient[solves.mask], -expected / len(DELEGATED + DONE), rtol=1e-4)
    shares = [1 - len(DELEGATED) / sum(map(len, DELEGATED_ROWS)), len(TITLE) / len(TITLE + DONE)]
    assert trainer.state.log_history[0]["trialflow/untrained_token_share"] == pytest.approx(np.mean(shares))


def test_a_row_that_trl_masks_for_its_length_gets_no_credit(step, engine, client):
    request = engine.request(credit={"utility": "reward"})
    # It ends inside the last reply, after the edit.
    config = {"max_completion_length": 150, "mask_truncated_completions": True}

    trainer, (misses, cut) = step(["solves", "misses"], config=config, request=request, client=client)

    assert trainer.state.log_history[0]["trialflow/credited"] == 0.5
    assert misses.trained == sampled(*SCRIPTS["misses"])
    np.testing.assert_allclose(cut.advantages, standardized(1, [1, 0]), atol=1e-6)
    assert not cut.gradient.any()


def test_evaluation_scores_its_trials_and_spends_nothing_on_credit(step, engine, client, id):
    request = engine.request(credit={"utility": "reward"}, labels={"run": id})
    config = {"per_device_eval_batch_size": 2}
    trainer, _ = step(["misses", "misses"], config=config, request=request, client=client)
    engine.scripts = ["solves", "misses"]
    trainer.__class__ = TrialTrainer

    trainer.evaluate(Dataset.from_dict({"prompt": ["hello"]}))

    assert trainer.state.log_history[-1]["eval_reward"] == 0.5
    assert [trial.credit for trial in client.list_trials({"run": id, "eval_step": "1"})] == [None, None]


def test_a_rows_own_instruction_reaches_its_trial(step, engine, client):
    columns = {"instruction": ["Mine."], "metadata": [{"patch": "gold"}]}
    step(
        ["solves", "misses"],
        columns=columns,
        request=engine.request(),
        client=client,
        from_row=["instruction"],
    )

    requests = [client.request(id)["request"] for id in engine.script_of]
    assert [(each["instruction"], each.get("metadata")) for each in requests] == [("Mine.", None)] * 2


@pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")
def test_an_environment_trains_on_its_rewards_and_never_on_a_failure(deployment, client, tmp_path):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(deployment.folder / "tokenizers/tiny")
    tokenizer.chat_template = qwen3_chat_template
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    commands, advantages, boxes = [SOLVE, "ls", "ls", SOLVE], [], []

    def call(command):
        return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            is_first = "<tool_response>" not in tokenizer.decode(prompt_ids[0])
            if is_first:
                assert 'Write "hello"' in tokenizer.decode(prompt_ids[0])
                boxes.extend(each.sandbox.id for each in self.environments)
                client.cancel(boxes[-1])
                client.wait(boxes[-1])
            texts = map(call, commands) if is_first else ["Done."] * len(prompt_ids)
            return [tokenizer.encode(f"{text}<|im_end|>") for text in texts], None, None

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            advantages.append(batch["advantages"].tolist())
            return batch

    settings = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 1000}
    trainer = Scripted(
        model,
        args=GRPOConfig(str(tmp_path), max_steps=2, use_cpu=True, bf16=False, save_strategy="no", **settings),
        train_dataset=Dataset.from_list([{"task": "hello", "prompt": [{"role": "user", "content": ""}]}]),
        processing_class=tokenizer,
        environment_factory=functools.partial(SandboxEnvironment, client=client),
    )
    trainer.train()

    assert advantages == [pytest.approx([*standardized(np.array([1, 0, 0]), [1, 0, 0]), 0], abs=1e-4)] * 2
    assert [client.wait(id).status for id in boxes] == (["scored"] * 3 + ["aborted"]) * 2

    # A batch that ended without its rewards.
    environment = trainer.environments[0]
    environment.reset(task="hello")
    unscored = environment.sandbox.id
    environment.reset(task="hello")
    assert (client.wait(unscored).status, environment.get_reward()) == ("aborted", 0)
