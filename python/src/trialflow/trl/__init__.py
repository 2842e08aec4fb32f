"""Trains with TRL's GRPO on trialflow's trials. Only `TrialTrainer` imports TRL."""

from typing import TYPE_CHECKING, Any

from ._environment import SandboxEnvironment
from ._rollout import Rollout, trial_reward

if TYPE_CHECKING:
    from ._trainer import TrialTrainer

__all__ = ["Rollout", "SandboxEnvironment", "TrialTrainer", "trial_reward"]


def __getattr__(name: str) -> Any:
    if name != "TrialTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._trainer import TrialTrainer

    return TrialTrainer
