"""Session server v2 gives a sample for each of a program's sequences. This picks those that train."""

from collections.abc import Sequence
from typing import Any

from .._results import Json
from .._samples import untrained_metric, untrained_share
from ._advantages import credit_metrics

UNTRAINED = "untrained_token_share"


def trainable(input: Any, samples: list[Any], trial: Json) -> list[Any]:
    """Of a scored trial's samples. Each is told the share of the trial's tokens that none of them trains."""
    sampled = (trial["usage"] or {}).get("completion_tokens")
    # An interrupted first reply stays in the tree beside the one that replaced it, and nobody acted on it.
    kept = [sample for sample in samples if not _is_fragment(sample)] or samples
    if len(kept) > 1 and not _takes_several(input):
        # miles's samples have no kind, but the main sequence's size is known.
        size = (sampled or 0) * (trial["program"] or {}).get("main_share", 1)
        kept = [min(kept, key=lambda sample: abs(sample.effective_response_length - size))]
    if len(kept) == 1:
        # miles sets it for several, and then no longer trims its batch to whole steps.
        kept[0].rollout_id = input.sample.rollout_id
    share = untrained_share(sampled, sum(sample.effective_response_length for sample in kept))
    for sample in kept:
        sample.metadata["agent_metrics"] = sample.metadata["agent_metrics"] | {UNTRAINED: share}
    return kept


def log_rollout(rollout_id: int, args: Any, samples: Sequence[Any], *_: Any) -> bool:
    """The rollout's log function. It adds the untrained share and credit's, and lets miles log the rest."""
    from miles.utils.metric_utils import compute_rollout_step
    from miles.utils.tracking_utils import tracking

    # By index, so that a trial counts once.
    metrics = {
        each.index: each.metadata.get("agent_metrics", {}) for each in samples if not each.remove_sample
    }
    metric = untrained_metric([each[UNTRAINED] for each in metrics.values() if UNTRAINED in each])
    step = {"rollout/step": compute_rollout_step(args, rollout_id)}
    tracking.log(args, metric | credit_metrics(args, samples) | step, step_key="rollout/step")
    return False


def _is_fragment(sample: Any) -> bool:
    path = sample.metadata.get("leaf", {}).get("path_node_ids", ())
    return len(path) == 1 and sample.status == sample.Status.ABORTED


def _takes_several(input: Any) -> bool:
    """Only Megatron's schedule counts a step in trials. Elsewhere each sample would count as one."""
    from miles.utils.multi_lora import is_multi_lora_enabled

    args = input.args
    by_samples = args.use_dynamic_global_batch_size or is_multi_lora_enabled(args) or input.evaluation
    return bool(args.train_backend == "megatron" and not args.indep_dp and not by_samples)
