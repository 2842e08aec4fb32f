import itertools
from collections import Counter
from typing import Any

import torch

from .._adapter import read_settings
from .._credit import credit_terms
from .._results import Json
from .._samples import untrained_metric

MEANS_OVER_ROWS = ("sequence_mean", "seq_mean_token_sum_norm")


def with_credit(trainer_class: Any) -> Any:
    """A subclass of a SkyRL trainer that adds edit credit, and counts scored trials rather than rows."""

    class CreditTrainer(trainer_class):
        def convert_to_training_input(self, generator_output: Json, uids: list[str]) -> Any:
            data = super().convert_to_training_input(generator_output, uids)
            rows = data.metadata["trialflow"] = generator_output["trialflow"]
            shares = [row["untrained_share"] for row in rows if row["scored"] and row["is_last"]]
            self.all_metrics.update(untrained_metric(shares))
            return data

        def compute_advantages_and_returns(self, data: Any) -> Any:
            rows, uids = data.metadata.pop("trialflow"), data.metadata["uids"]
            data.metadata["uids"] = _baselines(uids, rows)
            data = super().compute_advantages_and_returns(data)
            data.metadata["uids"] = uids
            ends = [at + 1 for at, row in enumerate(rows) if row["is_last"]]
            trials = data.metadata["trial_boundaries"] = list(itertools.pairwise([0, *ends]))

            mode = read_settings(self.cfg.trialflow).credit_mode
            # The estimators give one tensor as both advantages and returns.
            advantages = data["advantages"].clone()
            for first, end in trials:
                if not rows[first]["scored"]:
                    advantages[first:end] = 0
                # Responses are aligned to the right.
                starts = [advantages.shape[1] - int(mask.sum()) for mask in data["response_mask"][first:end]]
                credits, masks = [row["credit"] for row in rows[first:end]], data["loss_mask"][first:end]
                for at, term in enumerate(credit_terms(credits, masks.numpy(), mode, starts=starts), first):
                    advantages[at] += torch.from_numpy(term).to(advantages.dtype)
            data["advantages"] = advantages
            return data

        def _normalize_advantages(self, data: Any, mini_batch_boundaries: Any, *more: Any) -> Any:
            """SkyRL folds its loss reduction in here. A mean over rows becomes one over trials."""
            data = super()._normalize_advantages(data, mini_batch_boundaries, *more)
            reduction = self.cfg.trainer.algorithm.loss_reduction
            if reduction not in MEANS_OVER_ROWS:
                return data
            for low, high in mini_batch_boundaries:
                trials = [
                    (first, end) for first, end in data.metadata["trial_boundaries"] if low <= first < high
                ]
                data["advantages"][low:high] *= (high - low) / len(trials)
                if reduction == "sequence_mean":
                    for first, end in trials:
                        tokens = data["loss_mask"][first:end].sum(dim=-1, keepdim=True)
                        data["advantages"][first:end] *= tokens / tokens.sum().clamp(min=1)
            return data

    return CreditTrainer


def _baselines(uids: list[str], rows: list[Json]) -> list[str]:
    """An unscored row has its group's mean reward, which would still shrink the spread. So it stands alone.

    It stays beside a lone survivor, whose advantage would otherwise be its raw reward.
    """
    scored = Counter(uid for uid, row in zip(uids, rows, strict=False) if row["scored"] and row["is_last"])
    apart = {at for at, row in enumerate(rows) if not row["scored"] and scored[uids[at]] > 1}
    return [f"unscored{at}" if at in apart else uid for at, uid in enumerate(uids)]
