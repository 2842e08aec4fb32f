"""Harbor's agents on trialflow's sandboxes. Harbor must be installed."""

from ._environment import SandboxEnvironment
from ._terminus import run_terminus

__all__ = ["SandboxEnvironment", "run_terminus"]
