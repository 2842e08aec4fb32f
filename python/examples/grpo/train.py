"""GRPO on a CPU: TRL trains a small model on file chores, and each rollout is a trial in a Docker sandbox.

Exits with 1 if a group lost a member.
"""

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from deployment import Deployment
from engine import Engine
from plot import plot
from tasks import EDITS, write_lists, write_tasks
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig

from trialflow import Client, TrialResult
from trialflow.trl import TrialTrainer

GROUP_SIZE = 8
BATCH_SIZE = 16
TRAINED_LAYERS = 12
TURNS = len(EDITS)
TURN_TOKENS = 16
"""With --multi-turn, a reply's limit. A right one has about 13."""
KILLS = {1: "asked", 3: "sampled", 5: "answered"}
"""The step, counted from 0, and the engine's event at which the worker is killed."""


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kill-worker", action="store_true", help="with SIGKILL, during steps 2, 4 and 6")
    parser.add_argument("--out", type=Path, help="a new folder for the trials, the logs and run.json")
    parser.add_argument("--multi-turn", action="store_true", help=f"tasks of {TURNS} chores, one a turn")
    parser.add_argument("--credit", choices=["localized", "broadcast"], help="adds edit credit to advantages")
    args = parser.parse_args()
    if args.credit and not args.multi_turn:
        parser.error("--credit needs --multi-turn: in a trial of one turn it has no turns to tell apart.")
    return args


class Progress(TrainerCallback):
    """Follows the steps: tells the engine their number, kills the worker if asked to, and reports on each."""

    def __init__(self, client: Client, engine: Engine, deployment: Deployment, kills: dict[int, str]) -> None:
        self.steps: list[dict[str, Any]] = []
        self._client = client
        self._engine = engine
        self._deployment = deployment
        self._kills = dict(kills)
        self._killed: set[int] = set()
        engine.on_event = self._kill_if_due

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._engine.weight_version = state.global_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" not in logs:
            return
        step = self._engine.weight_version
        trials = self._client.list_trials({"step": str(step)})
        scored = [trial for trial in trials if isinstance(trial, TrialResult) and trial.status == "scored"]
        whole_groups = sum(count // GROUP_SIZE for count in Counter(trial.task for trial in scored).values())
        report = {
            "step": step + 1,
            "reward": logs["reward"],
            "scored": len(scored),
            "groups_lost": BATCH_SIZE // GROUP_SIZE - whole_groups,
            "retried": sum(bool(trial.retries) for trial in scored),
            "worker_killed": step in self._killed,
            "logprob_gap": logs["logprob_gap"],
            "solved": sum(trial.reward == 1 for trial in scored),
            "credited": round(logs["trialflow/credited"] * BATCH_SIZE),
        }
        self.steps.append(report)
        print(json.dumps(report), flush=True)

    def _kill_if_due(self, event: str) -> None:
        step = self._engine.weight_version
        if self._kills.get(step) == event and step not in self._killed:
            self._killed.add(step)
            self._deployment.kill_worker()


class CheckedTrainer(TrialTrainer):
    """Logs how far its logprobs are from the engine's. A wrong token or stale weights would show there."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], **options: Any) -> Any:
        outputs: list[Any] = []
        with model.register_forward_hook(lambda _model, _args, output: outputs.append(output)):
            loss = super().compute_loss(model, inputs, **options)
        sampled = inputs["sampling_per_token_logps"]
        gaps = (outputs[0].log_probs[:, -sampled.shape[1] :] - sampled).abs()
        largest = (gaps * inputs["completion_mask"] * inputs["tool_mask"]).max().item()
        self._metrics["train"]["logprob_gap"] = [max([largest, *self._metrics["train"]["logprob_gap"]])]
        return loss


def request_for(args: argparse.Namespace, engine: Engine) -> dict[str, Any]:
    request: dict[str, Any] = {"policy": {"api": "sglang", "base_url": engine.url, "model": "policy"}}
    if args.multi_turn:
        request["agent"] = {"max_turns": TURNS}
        request["policy"]["sampling"] = {"max_tokens": TURN_TOKENS}
    if args.credit:
        # Credit then knows no more than plain GRPO does. These verifiers are never flaky, so need no control.
        request["credit"] = {"utility": "reward", "control": False}
    return request


def train(args: argparse.Namespace, out: Path) -> list[dict[str, Any]]:
    tasks = (write_lists if args.multi_turn else write_tasks)(out / "tasks")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.save_pretrained(out / "tokenizers/policy")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    # Training only the upper layers saves most of the backward pass.
    model.requires_grad_(False).model.layers[-TRAINED_LAYERS:].requires_grad_(True)
    config = GRPOConfig(
        output_dir=str(out / "trainer"),
        max_steps=args.steps,
        seed=args.seed,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=BATCH_SIZE // GROUP_SIZE,
        max_completion_length=128 if args.multi_turn else 20,
        temperature=0.7,
        learning_rate=5e-5,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )

    engine = Engine(model, BATCH_SIZE)
    with contextlib.closing(Deployment(out, slots=BATCH_SIZE, multi_turn=args.multi_turn)) as deployment:
        client = deployment.start()
        progress = Progress(client, engine, deployment, KILLS if args.kill_worker else {})
        trainer = CheckedTrainer(
            model,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": tasks}),
            processing_class=tokenizer,
            callbacks=[progress],
            client=client,
            request=request_for(args, engine),
            credit_mode=args.credit or "localized",
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return progress.steps


def main() -> int:
    args = options()
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    # So that it cleans up as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    out = args.out or Path(tempfile.mkdtemp(prefix="trialflow-grpo-"))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        sys.exit(f"{out} is in use. Give --out a new or empty folder.")
    started = time.monotonic()
    steps = train(args, out)
    run = {"version": 1, "multi_turn": args.multi_turn, "credit": args.credit, "steps": steps}
    (out / "run.json").write_text(json.dumps(run, indent=1))
    plot(out / "reward.png", [out])

    lost = sum(step["groups_lost"] for step in steps)
    print(f"Groups lost: {lost} of {len(steps) * BATCH_SIZE // GROUP_SIZE}.", end=" ")
    print(f"It took {time.monotonic() - started:.0f} s. The run is in {out}.")
    return int(lost > 0)


if __name__ == "__main__":
    sys.exit(main())
