import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
from skyrl.train.generators.base import GeneratorInterface
from skyrl.train.generators.utils import build_vllm_cache_salt, get_rollout_metrics

from .._adapter import Settings, read_settings, row_fields, stand_in_reward
from .._bridge import Generation, check_routing, run_bridged
from .._requests import merged, sample_request
from .._results import Json
from .._rows import row_inputs
from .._samples import Sample, sample_metrics
from .._tasks import in_order

BUILT_IN_AGENTS = ("bash", "tool", "oracle", "nop")


def settings_of(cfg: Any) -> Settings:
    """Also refuses the options of SkyRL's that the generator could not honour."""
    settings, engine = read_settings(cfg.trialflow), cfg.generator.inference_engine
    option = "generator.inference_engine.enable_return_routed_experts"
    check_routing(settings, engine.enable_return_routed_experts, option)
    if cfg.generator.merge_stepwise_output:
        raise ValueError("A sequence's turns are joined already. Set generator.merge_stepwise_output=false.")
    if cfg.generator.step_wise_trajectories and cfg.trainer.algorithm.dynamic_sampling.type is not None:
        raise ValueError(
            "trainer.algorithm.dynamic_sampling takes each row for a trial, so it cannot be used with "
            "generator.step_wise_trajectories. Use trainer.algorithm.zero_variance_filter."
        )
    if engine.enable_return_sample_support_set:
        raise ValueError(
            "trialflow does not collect generator.inference_engine.enable_return_sample_support_set."
        )
    return settings


class TrialGenerator(GeneratorInterface):
    """Runs each row's task as a trial. `cfg` is the whole config, with its `trialflow` settings."""

    def __init__(self, cfg: Any, tokenizer: Any, inference_engine_client: Any) -> None:
        self._settings = settings_of(cfg)
        self._cfg = cfg
        self._engine = inference_engine_client
        self._model = resolve_policy_model_name(cfg)
        self._pad_id = tokenizer.pad_token_id

    async def generate(self, input_batch: Json) -> dict[str, Any]:
        """Answers in input order. An error or a cancellation cancels the batch's other trials."""
        ids = input_batch["trajectory_ids"]
        requests = [self._request(input_batch, row) for row in range(len(ids))]
        salt = None
        if self._cfg.generator.use_cache_salt:
            salt = build_vllm_cache_salt(self._engine.weight_version, self._model)
        return self._output(await in_order(self._run(request, salt) for request in requests), ids)

    def _request(self, batch: Json, row: int) -> dict[str, Any]:
        generator, trainer = self._cfg.generator, self._cfg.trainer
        is_program = self._settings.request.get("agent", {}).get("name", "bash") not in BUILT_IN_AGENTS
        defaults = {
            # SkyRL's default would end a program at its first call, which may only ask for a title.
            "agent": {} if is_program and generator.max_turns == 1 else {"max_turns": generator.max_turns},
            "policy": {
                "model": trainer.policy.model.path,
                "template_options": generator.chat_template_kwargs,
            },
        }
        template = merged(defaults, self._settings.request)
        if batch["batch_metadata"].training_phase == "eval":
            template |= {"credit": None, "priority": "high"}
        longest = generator.max_input_length + generator.sampling_params.max_generate_length
        return sample_request(
            template,
            sample=batch["trajectory_ids"][row].repetition_id,
            weight_version=batch["batch_metadata"].global_step,
            policy={"sampling": {k: v for k, v in batch["sampling_params"].items() if v is not None}},
            limits={"max_seq_len": trainer.algorithm.max_seq_len or longest},
            **row_fields(batch["env_extras"][row]),
            **row_inputs(
                {**batch["env_extras"][row], "prompt": batch["prompts"][row]}, self._settings.from_row
            ),
        )

    async def _run(self, request: Json, salt: str | None) -> Sample:
        id = str(uuid.uuid4())

        async def generate(trial: str, ids: list[int], sampling: dict[str, Any]) -> Generation:
            before = self._engine.weight_version
            asked = {
                "prompt_token_ids": [ids],
                "sampling_params": sampling | {"logprobs": 1},
                "session_ids": [trial],
                "cache_salt": salt,
            }
            output = await self._engine.generate(asked, model=self._model)
            return Generation(
                ids=output["response_ids"][0],
                logprobs=output["response_logprobs"][0],
                stop_reason=output["stop_reasons"][0],
                routed_experts=(output["rollout_expert_indices"] or [None])[0],
                weight_version=before if before == self._engine.weight_version else None,
            )

        several = self._cfg.generator.step_wise_trajectories
        try:
            return await run_bridged(
                self._settings, request, generate, pad_id=self._pad_id, id=id, several=several
            )
        finally:
            await self._engine.finish_session(id)

    def _output(self, samples: Sequence[Sample], ids: Sequence[Any]) -> dict[str, Any]:
        generator = self._cfg.generator
        reasons = [_stop_reason(sample) for sample in samples]
        rewards = _with_stand_ins(
            [
                0.0 if reason == "length" and generator.zero_reward_on_non_stop else sample.reward
                for sample, reason in zip(samples, reasons, strict=True)
            ],
            [id.instance_id for id in ids],
        )

        def by_row(values: Sequence[Any]) -> list[Any]:
            return [value for value, sample in zip(values, samples, strict=True) for _ in sample.rows]

        rows = [row for sample in samples for row in sample.rows]
        filtered = by_row([reason == "length" and generator.apply_overlong_filtering for reason in reasons])
        masks = [
            [0] * len(row.response_mask) if is_filtered else row.response_mask
            for row, is_filtered in zip(rows, filtered, strict=True)
        ]
        responses = [row.response_ids for row in rows]
        # SkyRL averages a metric over batches only if its name says so.
        shares = {name.replace("/", "/avg_"): share for name, share in sample_metrics(samples).items()}
        routing = [row.routed_experts for row in rows]
        output = {
            "prompt_token_ids": [row.prompt_ids for row in rows],
            "response_ids": responses,
            "rewards": by_row(rewards),
            "loss_masks": masks,
            "stop_reasons": by_row(reasons),
            "rollout_logprobs": [row.response_logprobs for row in rows],
            "rollout_expert_indices": None if routing[0] is None else routing,
            "trajectory_ids": by_row(ids),
            "rollout_metrics": get_rollout_metrics(responses, by_row(rewards), loss_masks=masks) | shares,
            # SkyRL slices and joins any list that has an entry for each row.
            "trialflow": [
                {
                    "id": sample.result and sample.result.id,
                    "scored": sample.reward is not None,
                    "credit": row.credit,
                    "is_last": row is sample,
                    "untrained_share": sample.untrained_share,
                }
                for sample in samples
                for row in sample.rows
            ],
        }
        if generator.step_wise_trajectories:
            output["is_last_step"] = [row is sample for sample in samples for row in sample.rows]
        return output


def _stop_reason(sample: Sample) -> str:
    """A timeout is a "stop": SkyRL's filters would otherwise let a policy dodge its reward by stalling."""
    if sample.result is None or sample.reward is None:
        return "error"
    return "length" if sample.result.stop_reason in ("response_length", "context_overflow") else "stop"


def _with_stand_ins(rewards: Sequence[float | None], groups: Sequence[str]) -> list[float]:
    """SkyRL needs a number for every row, and its sampling filters read them before any trainer can."""
    scored: defaultdict[str, list[float]] = defaultdict(list)
    for reward, group in zip(rewards, groups, strict=True):
        if reward is not None:
            scored[group].append(reward)
    return [
        stand_in_reward(scored[group] or [0.0]) if reward is None else reward
        for reward, group in zip(rewards, groups, strict=True)
    ]
