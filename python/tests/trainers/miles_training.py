"""miles's own steps from a rollout's samples to their advantages, on a CPU."""

from unittest import mock

import torch
from miles.backends.training_utils import data as training_data
from miles.backends.training_utils.loss import compute_advantages_and_returns
from miles.backends.training_utils.parallel import ParallelState, set_parallel_state
from miles.ray.rollout.metrics import log_rollout_data
from miles.ray.rollout.rollout_data_conversion import postprocess_rollout_data
from miles.ray.rollout.train_data_conversion import (
    convert_samples_to_train_data,
    process_rollout_data_shard,
    split_train_data_by_dp_raw,
)
from miles.utils.ft_utils.process_group_utils import GroupInfo
from miles.utils.misc import load_function
from miles.utils.tracking_utils import tracking


def advantages_of(args, data, cp_rank=0, cp_size=1):
    """The calls that both back ends make, on one rank. The rollout's logprobs stand in for a forward pass."""
    alone = GroupInfo(rank=0, size=1, group=None)
    groups = dict.fromkeys(["intra_dp", "intra_dp_cp", "tp", "pp", "ep", "etp", "indep_dp"], alone)
    set_parallel_state(ParallelState(**groups, cp=GroupInfo(rank=cp_rank, size=cp_size, group=None)))
    shard = process_rollout_data_shard(args, split_train_data_by_dp_raw(args, data, dp_size=1)[0])
    with (
        mock.patch.object(training_data, "process_rollout_data", return_value=(shard, None)),
        mock.patch.object(torch.cuda, "current_device", return_value="cpu"),
    ):
        batch, _ = training_data.get_rollout_data(args, None)
    batch["log_probs"] = batch["rollout_log_probs"]
    compute_advantages_and_returns(args, batch)
    return batch["advantages"]


def final_rows(args, groups):
    samples, metadata = postprocess_rollout_data(args, groups, {"dp_size": 1})
    for sample in samples:
        sample.validate()
    with mock.patch.object(tracking, "log") as log:
        log_rollout_data(0, args, samples, {}, 1.0)
    post_process = load_function(args.custom_reward_post_process_path)
    data = convert_samples_to_train_data(args, samples, metadata, None, post_process)
    data["args"] = args
    data["logged"] = {name: value for call in log.call_args_list for name, value in call.args[1].items()}
    masks = [torch.tensor(mask) for mask in data["loss_masks"]]
    advantages = advantages_of(args, data)
    rows = [
        (sample, torch.tensor(tokens[-len(mask) :])[mask > 0].tolist(), values[mask > 0].numpy())
        for sample, tokens, mask, values in zip(samples, data["tokens"], masks, advantages, strict=True)
    ]
    return rows, data
