"""For mini-swe-agent 2: `mini --environment-class trialflow.minisweagent.SandboxEnvironment`."""

import dataclasses
import platform
from typing import Any

from minisweagent.exceptions import Submitted

from ._client import Client
from ._errors import TrialEndedError
from ._results import TrialResult

SUBMIT_MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@dataclasses.dataclass
class Config:
    task: str
    url: str | None = None
    request: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The rest of the trial's request."""
    cwd: str = ""
    env: dict[str, Any] = dataclasses.field(default_factory=dict)
    timeout: float = 30


class SandboxEnvironment:
    """Its settings are the config's `environment` section. The trial is submitted when the agent finishes.

    If the agent stops at a limit of its own, call `submit` for the reward, or `cleanup` to cancel the trial.
    """

    def __init__(self, **settings: Any) -> None:
        known = [field.name for field in dataclasses.fields(Config)]
        if "task" not in settings:
            raise ValueError("Name the trialflow task, as with: -c mini.yaml -c environment.task=NAME")
        if unknown := [key for key in settings if key not in known]:
            raise ValueError(
                f"There is no setting environment.{unknown[0]}. The settings are: {', '.join(known)}."
            )
        self.config = Config(**settings)
        self.result: TrialResult | None = None
        self.sandbox = Client(self.config.url).sandbox({**self.config.request, "task": str(self.config.task)})
        self.sandbox.start()

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Any failure of trialflow's is raised, so that the model never takes it for a command's output."""
        timeout = timeout or self.config.timeout
        env = {name: str(value) for name, value in self.config.env.items()}
        try:
            run = self.sandbox.run(
                action.get("command", ""), timeout=timeout, cwd=cwd or self.config.cwd or None, env=env
            )
        except TrialEndedError:
            raise self._exit("") from None
        first, _, rest = run.output.lstrip().partition("\n")
        if first.strip() == SUBMIT_MARKER and run.returncode == 0:
            raise self._exit(rest)
        problem = f"The command was killed after {timeout:g} seconds." if run.timed_out else ""
        return {"output": run.output, "returncode": run.returncode, "exception_info": problem}

    def submit(self) -> TrialResult:
        self.result = self.sandbox.submit()
        return self.result

    def cleanup(self) -> None:
        self.sandbox.close()

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        """`instruction` is the task's own."""
        # As mini's own Docker environment does. A command would count as the policy's first turn.
        uname = platform.uname()._asdict() | {"system": "Linux"}
        return {
            **dataclasses.asdict(self.config),
            **uname,
            "instruction": self.sandbox.instruction,
            **more,
        }

    def serialize(self) -> dict[str, Any]:
        kind = f"{type(self).__module__}.{type(self).__name__}"
        # The URL may hold the token.
        config = {"environment": dataclasses.asdict(self.config) | {"url": None}, "environment_type": kind}
        return {
            "info": {
                "config": config,
                "trialflow": self.result.raw if self.result else {"id": self.sandbox.id},
            }
        }

    def _exit(self, submission: str) -> Exception:
        result = self.submit()
        status = (
            "Submitted"
            if result.stop_reason == "submitted"
            else f"trialflow: {result.stop_reason or result.status}"
        )
        extra = {"exit_status": status, "submission": submission, "reward": result.reward}
        error: Exception = Submitted({"role": "exit", "content": submission, "extra": extra})
        return error
