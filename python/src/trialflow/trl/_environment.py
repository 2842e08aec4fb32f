"""For `GRPOTrainer(environment_factory=…)`, where TRL runs the loop and samples by itself."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from .._adapter import row_fields
from .._background import block_on
from .._client import Client
from .._errors import BackstopError, InvalidRequestError, TrialEndedError, TrialflowError, UnavailableError
from .._gateway import log
from .._requests import merged
from .._results import Json
from .._rows import row_inputs, row_keys
from .._samples import why_unscored
from .._sandbox import AsyncSandbox

T = TypeVar("T")
ENDED = "The sandbox has ended. Make no more calls."


class SandboxEnvironment:
    """A sandbox for each rollout, with one tool. A subclass's own tools should call through `_use`.

    Args:
        request: A trial's request without its task, which each row names in `task` or `instance_id`.
        from_row: What else to take from a row: instruction, system_prompt, env or metadata.
        max_output: Characters of a command's output that the policy sees.
    """

    def __init__(
        self,
        request: Json | None = None,
        client: Client | None = None,
        *,
        from_row: Sequence[str] = (),
        max_output: int = 10_000,
    ) -> None:
        self.sandbox: AsyncSandbox | None = None
        self._request = request or {}
        self._client = (client or Client())._async
        self._from_row = row_keys(from_row)
        self._max_output = max_output
        self._failure: Exception | None = None

    def reset(self, **row: Any) -> str | None:
        """Gives the task's instruction, which TRL adds to the row's prompt."""
        # TRL never closes an instance, and a batch may have ended without its rewards.
        if self.sandbox:
            block_on(self.sandbox.close())
        self._failure = None
        self.sandbox = self._client.sandbox(
            merged(self._request, row_fields(row) | row_inputs(row, self._from_row))
        )
        try:
            block_on(self.sandbox.start())
        except (TrialEndedError, BackstopError) as error:
            self._failure = error
            return None
        return self.sandbox.instruction

    async def bash(self, command: str) -> str:
        """Runs a command in a new shell, in the task's working directory.

        Args:
            command: The bash source.
        """
        if not isinstance(command, str):
            return "The command must be text, so nothing ran."
        run = await self._use(lambda box: box.run(command))
        if run is None:
            return ENDED
        half, output = self._max_output // 2, run.output
        if len(output) > self._max_output:
            output = f"{output[:half]}\n[truncated]\n{output[len(output) - half :]}"
        return f"{output}\n[{'timed out' if run.timed_out else f'exit code {run.returncode}'}]".lstrip()

    def get_reward(self) -> float | None:
        """None for a failure of ours, which TRL leaves out of the group's baseline."""
        return block_on(self._reward())

    async def _use(self, call: Callable[[AsyncSandbox], Awaitable[T]]) -> T | None:
        """None once the trial has ended or failed. TRL would train on an error as the tool's answer."""
        if self.sandbox is None or self._failure:
            return None
        try:
            return await call(self.sandbox)
        except TrialEndedError:
            pass
        except InvalidRequestError:
            # What the policy's own arguments cause is its to see.
            raise
        except TrialflowError as error:
            self._failure = error
        return None

    async def _reward(self) -> float | None:
        if self.sandbox is None:
            return None
        try:
            if self._failure is None:
                result = await self.sandbox.submit()
                if result.reward is None:
                    log.warning('The trial "%s" is masked (%s)', result.id, why_unscored(result))
                return result.reward
        except (TimeoutError, UnavailableError) as error:
            self._failure = error
        finally:
            await self.sandbox.close()
        log.warning('The trial "%s" is masked (%s)', self.sandbox.id, self._failure)
        return None
