"""The `rollout_func` and the reward function. Both work in TRL's own `GRPOTrainer`."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from .._background import block_on
from .._client import Client
from .._errors import TrialflowError
from .._requests import sample_request
from .._results import Json
from .._samples import Sample, run_samples, sample_metrics, untrained_metric, why_unscored

UNFILTERED = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
MAX_UNSCORED_STEPS = 3


class Rollout:
    """A `rollout_func` that runs a trial for each prompt. A prompt is the name of a task.

    TRL finds a group by its rows' places, so a trial has one row: its main sequence.

    Args:
        request: A trial's request without its task. The trainer's configuration sets the sampling and
            `limits.response_length`.
        client: Else `Client()`.
        max_unscored_steps: After this many batches in a row without a scored trial, it raises
            `TrialflowError`. TRL itself would run on to its last step, and learn nothing.
    """

    def __init__(
        self, request: Json, client: Client | None = None, *, max_unscored_steps: int = MAX_UNSCORED_STEPS
    ) -> None:
        if max_unscored_steps < 1:
            raise ValueError(f"max_unscored_steps must be at least 1, not {max_unscored_steps!r}.")
        self._max_unscored_steps = max_unscored_steps
        self._unscored_steps = 0
        self._request = request
        self._client = client or Client()

    def __call__(self, prompts: Sequence[object], trainer: Any) -> dict[str, list[Any]]:
        if trainer.tools:
            raise ValueError("TRL would train on the observations of a trainer that has tools. Remove them.")
        if self._request.get("credit") is not None and not hasattr(trainer, "credit_mode"):
            raise ValueError("GRPOTrainer would drop the request's credit. Use trialflow.trl.TrialTrainer.")

        training = trainer.model.training
        group_size = trainer.num_generations if training else trainer.num_generations_eval
        # TRL has already repeated each prompt, and a group can straddle two processes.
        first_row = trainer.accelerator.process_index * len(prompts)
        step = trainer.state.global_step
        overrides = _settings(trainer.args) | {"labels": {"step": str(step)}}
        if not training:
            overrides |= {"credit": None, "labels": {"eval_step": str(step)}}
        inputs: list[Json] = getattr(trainer, "row_inputs", [{}] * len(prompts))
        requests = [
            sample_request(
                self._request,
                task=_task(prompt),
                sample=row % group_size,
                weight_version=step,
                **overrides,
                **own,
            )
            for row, (prompt, own) in enumerate(zip(prompts, inputs, strict=True), first_row)
        ]
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        samples = block_on(run_samples(self._client._async, requests, pad_id=tokenizer.pad_token_id))
        if training:
            self._check_progress(samples, trainer.accelerator)
        return {
            "prompt_ids": [sample.prompt_ids for sample in samples],
            "completion_ids": [sample.response_ids for sample in samples],
            "logprobs": [sample.response_logprobs for sample in samples],
            "env_mask": [sample.response_mask for sample in samples],
            "trial": samples,
        }

    def _check_progress(self, samples: Sequence[Sample], accelerator: Any) -> None:
        causes = [None if each.reward is not None else why_unscored(each.result) for each in samples]
        if getattr(accelerator, "num_processes", 1) > 1:
            from accelerate.utils import gather_object

            # One that stopped alone would leave the others waiting for it.
            causes = gather_object(causes)
        self._unscored_steps = 0 if None in causes else self._unscored_steps + 1
        if self._unscored_steps >= self._max_unscored_steps:
            [(cause, count)] = Counter(causes).most_common(1)
            raise TrialflowError(
                f"No trial was scored in {self._unscored_steps} steps in a row. "
                f"In the last, {count} of {len(causes)} ended with {cause}"
            )


def trial_reward(
    trial: Sequence[Sample], log_metric: Callable[[str, float], None], **_: Any
) -> list[float | None]:
    """The rewards of `Rollout`'s trials. TRL leaves a None out of its group's baseline."""
    untrained = untrained_metric([sample.untrained_share for sample in trial if sample.reward is not None])
    for name, share in (sample_metrics(trial) | untrained).items():
        log_metric(name, share)
    return [sample.reward for sample in trial]


def _task(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise ValueError(f'The dataset\'s "prompt" column must hold names of tasks, not {prompt!r:.200}.')
    return prompt


def _settings(args: Any) -> dict[str, Any]:
    # TRL divides its logits by this temperature, so the engine must sample with the same one.
    sampling = {"temperature": args.temperature}
    sampling |= {
        name: getattr(args, name)
        for name, off in UNFILTERED.items()
        if getattr(args, name) not in (None, off)
    }
    limits = {"response_length": args.max_completion_length} if args.max_completion_length else {}
    return {"policy": {"sampling": sampling}, "limits": limits}
