"""verl's V1 trainers, with edit credit in their advantages, and with trials of several rows."""

from types import SimpleNamespace
from typing import Any

import ray
import torch
import transfer_queue as tq
from omegaconf import open_dict
from tensordict import TensorDict
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.v1.trainer_base import TRAINER_REGISTRY, get_trainer_cls

from .._credit import credit_terms
from .._samples import untrained_metric
from ._rows import ADDS_CREDIT, averages_each_row, padded_evenly, trials_in, update_count, why_one_row


def with_credit(trainer_class: Any) -> Any:
    """A subclass of any V1 trainer. Credit cannot travel as a token reward, because GRPO sums those."""

    class CreditTrainer(trainer_class):
        actor_rollout_wg: Any

        def __init__(self, config: Any) -> None:
            with open_dict(config):
                config[ADDS_CREDIT] = True
            super().__init__(config)

        def _balance_batch(self, batch: Any, *args: Any, **options: Any) -> Any:
            if not why_one_row(self.config):
                batch = padded_evenly(batch, self.config, self.tokenizer.eos_token_id)
            return super()._balance_batch(batch, *args, **options)

        def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
            batch = super()._compute_advantage(batch, metrics)
            return _adjust_advantages(batch, metrics, averages_each_row(self.config))

        def _update_actor(self, batch: Any, metrics: dict[str, Any]) -> Any:
            if why_one_row(self.config):
                return super()._update_actor(batch, metrics)
            workers = self.actor_rollout_wg

            # verl sets the size just before this call. The loss's divisor stays a count of trials.
            def update_actor(batch: Any) -> Any:
                batch.extra_info["mini_batch_size"] = len(batch) // update_count(batch, self.config)
                return workers.update_actor(batch)

            self.actor_rollout_wg = SimpleNamespace(update_actor=update_actor)
            try:
                return super()._update_actor(batch, metrics)
            finally:
                self.actor_rollout_wg = workers

    return CreditTrainer


def _adjust_advantages(batch: Any, metrics: dict[str, Any], by_share: bool) -> Any:
    """Adds credit. With `by_share`, it also scales each row by its share of its trial's trained tokens."""
    place = {"keys": batch.keys, "partition_id": batch.partition_id}
    data = tq.kv_batch_get(**place, select_fields=["advantages", "response_mask", "extra_fields"])
    advantages, all_masks = list(data["advantages"].unbind()), data["response_mask"].unbind()
    fields = [getattr(extra, "data", extra).get("trialflow") for extra in data["extra_fields"]]
    trials, credited, untrained = trials_in(batch), 0, []
    # Rows of other agent loops have no such field.
    for rows in (rows for rows in trials if fields[rows[0]]):
        trial, masks = fields[rows[0]], [all_masks[row].numpy() for row in rows]
        terms = credit_terms([fields[row]["credit"] for row in rows], masks, trial["credit_mode"])
        total = max(sum(int(mask.sum()) for mask in masks), 1)
        for row, mask, term in zip(rows, masks, terms, strict=True):
            weight = int(mask.sum()) / total if by_share else 1
            advantages[row] = weight * (advantages[row] + torch.from_numpy(term).to(advantages[row].dtype))
        credited += any(term.any() for term in terms)
        # A lone survivor's twin is no trial.
        if trial["id"]:
            untrained.append(trial["untrained_share"])
    metrics.update({"trialflow/credited": credited / len(trials)} | untrained_metric(untrained))
    nested = torch.nested.as_nested_tensor(advantages, layout=torch.jagged)
    return tq.kv_batch_put(**place, fields=TensorDict({"advantages": nested}, batch_size=len(advantages)))


def _register_with_credit(mode: str) -> None:
    # In the mode's own place: under any other name, "sync" would get the asynchronous replay buffer.
    TRAINER_REGISTRY[mode] = with_credit(get_trainer_cls(mode))


@ray.remote
class TaskRunner(TaskRunnerV1.__ray_actor_class__):
    def run(self, config: Any) -> None:
        # Not inline, because Ray ships this class by value, with a copy of any dict that it names.
        _register_with_credit(config.trainer.v1.trainer_mode)
        super().run(config)
