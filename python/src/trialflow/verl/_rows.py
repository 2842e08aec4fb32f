"""A trial of several sequences is several rows. verl counts rows, so this keeps its weight at one."""

import math
from collections import defaultdict
from typing import Any

from verl.trainer.distillation import is_distillation_enabled
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size

ADDS_CREDIT = "trialflow_adds_credit"
"""A key of the trainer's config, which the entry point sets."""


def why_one_row(config: Any) -> str | None:
    """None if the trainer can take several rows of a trial."""
    if not config.get(ADDS_CREDIT):
        return "verl's own trainer would give further rows more updates. Use `python -m trialflow.verl`"
    if config.algorithm.adv_estimator != "grpo" or config.critic.enable:
        return "only algorithm.adv_estimator=grpo, without a critic, counts several rows as one trial"
    if is_distillation_enabled(config.get("distillation")):
        return "verl asks its teacher about only one row of a trial"
    if config.actor_rollout_ref.actor.policy_loss.loss_mode == "geo_mean":
        return "the geo_mean loss gives each row a whole weight"
    return None


def trials_in(batch: Any) -> list[list[int]]:
    """Each trial's rows. A key is `{uid}_{session}_{index}`."""
    rows: defaultdict[str, list[int]] = defaultdict(list)
    for row, (key, tag) in enumerate(zip(batch.keys, batch.tags, strict=True)):
        if not tag.get("is_padding"):
            rows[key.rpartition("_")[0]].append(row)
    return list(rows.values())


def averages_each_row(config: Any) -> bool:
    """Whether a title's few tokens would weigh as much in the loss as a whole trial's."""
    actor = config.actor_rollout_ref.actor
    return bool(actor.loss_agg_mode == "seq-mean-token-mean" or actor.policy_loss.loss_mode == "sapo")


def update_count(batch: Any, config: Any) -> int:
    """How many mini-batches verl would make if each trial were one row."""
    return math.ceil(len(trials_in(batch)) / _mini_batch_trials(config))


def padded_evenly(batch: Any, config: Any, eos_id: int) -> Any:
    """Pads the batch to split into `update_count` parts, each with its share of the real rows."""
    real = len(batch)
    if real == len(trials_in(batch)):
        return batch
    multiple = update_count(batch, config) * _mini_batch_trials(config)
    batch = upsample_batch_to_divisible_size(batch, multiple, eos_id)
    # With the padding at the end, the last update would rest on a few rows, or none.
    places = [(row + 0.5) / count for count in (real, len(batch) - real) for row in range(count)]
    batch.reorder(sorted(range(len(batch)), key=places.__getitem__))
    return batch


def _mini_batch_trials(config: Any) -> int:
    return int(config.actor_rollout_ref.actor.ppo_mini_batch_size * config.actor_rollout_ref.rollout.n)
