import asyncio
import dataclasses
import functools
import itertools
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput

from .._adapter import read_settings, row_fields
from .._bridge import Generation, check_routing, run_bridged
from .._errors import TrialflowError
from .._gateway import log
from .._requests import merged, sample_request
from .._results import Json
from .._rows import row_inputs
from .._samples import Sample, placeholder
from ._groups import member_of
from ._rows import ADDS_CREDIT, why_one_row


# Not under verl's @register, which would replace the YAML entry, and its settings, as it imports this module.
class TrialAgentLoop(AgentLoopBase):
    """Runs a row's task as a trial. verl makes an instance for each sample."""

    def __init__(self, *args: Any, trialflow: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._settings = read_settings(_plain(trialflow))
        self._versions: list[int] = []
        self._calls: dict[asyncio.Task[Any], str] = {}
        replayed = self.rollout_config.enable_rollout_routing_replay
        check_routing(self._settings, replayed, "actor_rollout_ref.rollout.enable_rollout_routing_replay")
        if "credit" in self._settings.request and not self.config.get(ADDS_CREDIT):
            raise ValueError(
                "verl's own trainer would ignore edit credit. Start it with `python -m trialflow.verl`."
            )

    async def run(self, sampling_params: Json, **row: Any) -> list[AgentLoopOutput]:
        """An unscored trial gives no output, so it is in no baseline, and verl pads the batch for it."""
        if "session_id" not in row:
            raise ValueError("Set trainer.use_v1=true: the legacy trainer cannot leave out a failed trial.")
        request, session = self._request(sampling_params, row), int(row["session_id"])
        pad_id = self.tokenizer.eos_token_id
        obstacle = why_one_row(self.config)
        with member_of(row["uid"]) as group:
            sample = await run_bridged(
                self._settings, request, self._generate, pad_id=pad_id, several=obstacle is None
            )
            # verl cannot abort one generation, and puts its engines to sleep once the last sample is in.
            await asyncio.gather(*self._calls, return_exceptions=True)
            if sample.reward is not None:
                group.rewards.append(sample.reward)
                if obstacle and sample.result and sample.result.program and sample.untrained_share > 0:
                    _warn_once(obstacle)
                return [self._output(each, row, sample.untrained_share) for each in sample.rows]
            group.unscored.append(session)

        await group.ended.wait()
        if len(group.rewards) > 1 or session != min(group.unscored):
            return []
        if not group.rewards:
            # verl can replace a group that failed, but not one that finished empty.
            error = sample.result and sample.result.error
            raise TrialflowError(f'No trial of "{request["task"]}" was scored: {error or sample.status}')
        # A lone survivor's advantage would be its raw reward. Beside a masked twin it is 0.
        twin = placeholder(None, pad_id)
        twin = dataclasses.replace(twin, reward=group.rewards[0], routed_experts=sample.routed_experts)
        return [self._output(twin, row, 0.0)]

    def _request(self, sampling_params: Json, row: Json) -> dict[str, Any]:
        rollout = self.rollout_config
        policy = {
            "model": self.config.actor_rollout_ref.model.path,
            "template_options": _plain(self.apply_chat_template_kwargs) or {},
        }
        if rollout.max_model_len:
            policy["context_length"] = rollout.max_model_len
        limits = {
            "response_length": rollout.response_length,
            "max_seq_len": rollout.prompt_length + rollout.response_length,
        }
        return sample_request(
            merged({"policy": policy}, self._settings.request),
            sample=int(row["session_id"]),
            weight_version=int(row["global_steps"]),
            policy={"sampling": {key: value for key, value in sampling_params.items() if key != "logprobs"}},
            limits=limits,
            **row_fields(row),
            # verl keeps the prompt's messages under another name.
            **row_inputs({**row, "prompt": row.get("raw_prompt")}, self._settings.from_row),
        )

    async def _generate(self, trial: str, ids: list[int], sampling: dict[str, Any]) -> Generation:
        id = self._request_id(trial)
        call = asyncio.create_task(
            self.server_manager.generate(id, prompt_ids=ids, sampling_params=sampling | {"logprobs": True})
        )
        self._calls[call] = id
        call.add_done_callback(self._calls.pop)
        output = await asyncio.shield(call)
        # verl's asynchronous client resumes an aborted generation by itself, so one can span versions.
        stamps = {output.extra_fields.get(f"{end}_global_steps") for end in ("min", "max")} - {None}
        if output.token_ids:
            self._versions += stamps
        version = min(stamps) if len(stamps) == 1 else None
        return Generation(
            output.token_ids, output.log_probs, output.stop_reason, output.routed_experts, version
        )

    def _request_id(self, trial: str) -> str:
        """It keeps a trial on one server. Under full_determinism it is the engine's too, so none repeats."""
        if not getattr(self.rollout_config, "full_determinism", False):
            return trial
        ids = itertools.chain([trial], (f"{trial}+{lane}" for lane in itertools.count(1)))
        return next(id for id in ids if id not in self._calls.values())

    def _output(self, sample: Sample, row: Json, untrained_share: float) -> AgentLoopOutput:
        result = sample.result
        timings = result.timings if result else {}
        # Step N samples from the weights of step N - 1.
        versions = self._versions or [max(int(row["global_steps"]) - 1, 0)]
        return AgentLoopOutput(
            prompt_ids=sample.prompt_ids,
            response_ids=sample.response_ids,
            response_mask=sample.response_mask,
            # Always, as verl's own padding rows have them, and a field must be in every row or none.
            response_logprobs=sample.response_logprobs,
            routed_experts=sample.routed_experts,
            reward_score=sample.reward,
            # verl counts the messages of both sides.
            num_turns=2 * result.turns if result else 0,
            metrics=AgentLoopMetrics(
                generate_sequences=timings.get("model", 0),
                tool_calls=timings.get("commands", 0),
                compute_score=timings.get("verify", 0),
            ),
            extra_fields={
                "min_global_steps": min(versions),
                "max_global_steps": max(versions),
                "reward_extra_info": {"score": sample.reward},
                "trialflow": {
                    "id": result and result.id,
                    "stop_reason": result and result.stop_reason,
                    "credit": sample.credit,
                    "credit_mode": self._settings.credit_mode,
                    "untrained_share": untrained_share,
                },
            },
        )


@functools.cache
def _warn_once(obstacle: str) -> None:
    log.warning("Only a program's main sequence trains: %s.", obstacle)


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
