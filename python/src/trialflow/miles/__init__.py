"""Trains with miles on trialflow's trials. miles finds `abort` by itself, beside the agent function."""

from ._advantages import add_credit
from ._agent import abort, generate, run
from ._groups import keep_group, reward
from ._sequences import log_rollout

__all__ = ["abort", "add_credit", "generate", "keep_group", "log_rollout", "reward", "run"]
