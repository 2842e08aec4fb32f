"""Terminus 2, with its commands and its model calls going through one trial."""

import tempfile
from pathlib import Path
from typing import Any

from harbor.agents.terminus_2 import Terminus2
from harbor.llms.base import BaseLLM, ContextLengthExceededError, LLMResponse
from harbor.models.agent.context import AgentContext
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths

from .._async_client import AsyncClient
from .._errors import ContextOverflowError, TrialEndedError, TrialflowError
from .._gateway import log
from .._results import Json, TrialResult
from .._sandbox import AsyncSandbox
from ._environment import SandboxEnvironment

ASSUMED_CONTEXT = 131_072


class _Model(BaseLLM):
    """Unlike LiteLLM, it rides out an outage, and never has a reply sampled twice."""

    def __init__(self, box: AsyncSandbox, context_length: int) -> None:
        super().__init__()
        self._box = box
        self._context_length = context_length
        self.has_replied = False
        self.failure: TrialflowError | None = None

    async def call(self, prompt: str, message_history: list[Json] | None = None, **_: Any) -> Any:
        try:
            message = await self._box.chat([*(message_history or []), {"role": "user", "content": prompt}])
        except ContextOverflowError as error:
            raise ContextLengthExceededError from error
        except TrialflowError as error:
            # Terminus goes on after some errors, as if the model had spoken.
            self.failure = error
            raise
        self.has_replied = True
        return LLMResponse(
            content=message["content"] or "", reasoning_content=message.get("reasoning_content")
        )

    def get_model_context_limit(self) -> int:
        return self._context_length

    def get_model_output_limit(self) -> None:
        return None


async def run_terminus(
    client: AsyncClient, request: Json, *, id: str | None = None, **options: Any
) -> TrialResult:
    """Runs a request that has a `policy`. trialflow verifies it, and `client.sequences` has its tokens.

    `options` are those of Terminus 2, such as `parser_name`. Its logs are kept only if you give a `logs_dir`.
    """
    if not request.get("policy") or "system_prompt" in request:
        raise ValueError('Terminus 2 needs a request with a "policy", and brings its own system prompt.')
    box = client.sandbox(request, id=id)
    model = _Model(box, request["policy"].get("context_length", ASSUMED_CONTEXT))

    class Agent(Terminus2):
        def _init_llm(self, *_: Any, **__: Any) -> _Model:
            return model

        async def _execute_commands(self, commands: list[Any], session: Any) -> Any:
            # Terminus would wait on this machine, off the agent's clock, and so could outwait the deadline.
            for command in commands:
                await session.send_keys(command.keystrokes, block=False, min_timeout_sec=0)
                if command.duration_sec > 0:
                    await box.run(f"sleep {command.duration_sec:.3f}", timeout=command.duration_sec + 1)
            return await super()._execute_commands([], session)

    with tempfile.TemporaryDirectory() as scratch:
        paths = TrialPaths(Path(scratch))
        paths.mkdir()
        defaults = {"logs_dir": paths.agent_dir, "record_terminal_session": False}
        agent = Agent(model_name=f"openai/{request['policy'].get('model')}", **defaults | options)
        environment = SandboxEnvironment(
            Path(scratch, "environment"), "trialflow", box.id, paths, EnvironmentConfig(), sandbox=box
        )
        try:
            try:
                await box.start()
                await agent.setup(environment)
                await agent.run(box.instruction, environment, AgentContext())
            except TrialEndedError:
                pass
            except Exception as error:
                if isinstance(error, TrialflowError) or not model.has_replied:
                    raise
                # The policy can end its own terminal, and must not escape its score that way.
                log.warning('Terminus stopped in the trial "%s", whose work is verified: %s', box.id, error)
            if model.failure and not isinstance(model.failure, TrialEndedError):
                raise model.failure
            return await box.submit()
        finally:
            await box.close()
