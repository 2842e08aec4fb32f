"""What `GRPOTrainer` cannot be told from outside: per-token advantages, and rows with no reward at all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from trl import GRPOTrainer

from .._client import Client
from .._credit import CreditMode, credit_term
from .._credit import credit_mode as checked_mode
from .._results import Json
from .._rows import row_inputs, row_keys
from ._rollout import MAX_UNSCORED_STEPS, Rollout, trial_reward

Batch = dict[str, Any]


class TrialTrainer(GRPOTrainer):
    """`GRPOTrainer` with trialflow's rollouts, rewards and edit credit. Other arguments are TRL's.

    Args:
        request, client, max_unscored_steps: As for `Rollout`.
        credit_mode: Where the request's credit goes: on the edit's own tokens, or spread over the sample's.
        from_row: What to take from a row's columns: instruction, system_prompt, env or metadata.
        reward_funcs: Further rewards, after `trial_reward`. They count only for scored trials.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = (),
        *,
        request: Json,
        client: Client | None = None,
        credit_mode: CreditMode = "localized",
        max_unscored_steps: int = MAX_UNSCORED_STEPS,
        from_row: Sequence[str] = (),
        **options: Any,
    ) -> None:
        self.credit_mode = checked_mode(credit_mode)
        self._from_row = row_keys(from_row)
        if "prompt" in self._from_row:
            raise ValueError('A row\'s "prompt" names its task. Put its text in "instruction".')
        further = reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        rewards = [trial_reward, *(each for each in further if each not in (None, trial_reward))]
        rollout = Rollout(request, client, max_unscored_steps=max_unscored_steps)
        super().__init__(model, reward_funcs=rewards, rollout_func=rollout, **options)

    def _calculate_rewards(self, *args: Any, **options: Any) -> Any:
        rewards = super()._calculate_rewards(*args, **options)
        # TRL leaves a row out of the baseline only if none of the functions gave it a reward.
        rewards[rewards[:, 0].isnan()] = np.nan
        return rewards

    def _generate_and_score_completions(self, inputs: list[Batch]) -> Batch:
        # TRL writes the rollout's extra keys into these rows.
        rows = [dict(row) for row in inputs]
        # TRL hands a rollout only the prompts.
        self.row_inputs = [row_inputs(row, self._from_row) for row in rows]
        batch: Batch = super()._generate_and_score_completions(rows)
        credits = [row["trial"].credit for row in rows]
        if any(credits):
            masks = (batch["completion_mask"] * batch["tool_mask"]).cpu().numpy()
            terms = [credit_term(*pair, self.credit_mode) for pair in zip(credits, masks, strict=True)]
            advantages = batch["advantages"]
            batch["advantages"] = advantages[:, None] + advantages.new_tensor(np.stack(terms))
        return batch

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        batch: Batch = super()._prepare_inputs(generation_batch)
        # TRL trims each micro-batch to its longest completion, but not the advantages.
        if batch["advantages"].ndim == 2:
            return batch | {"advantages": batch["advantages"][:, : batch["completion_ids"].shape[1]]}
        return batch
