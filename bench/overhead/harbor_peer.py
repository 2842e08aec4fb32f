"""The least agent that Harbor can run: each turn is a bare HTTP call, and an exec in its environment.

Usage: harbor run -a harbor_peer:BareAgent --agent-kwarg url=BASE_URL
So the peer is not charged for LiteLLM, a terminal or a trajectory.
"""

import json
from typing import Any

import httpx
from harbor.agents.base import BaseAgent
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext

SUBMIT_MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"

# One for all trials, since making a client is slow and blocks Harbor's event loop.
CLIENT = httpx.AsyncClient(timeout=300, trust_env=False)


class BareAgent(BaseAgent):
    def __init__(self, *args: Any, url: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.url = url

    @staticmethod
    def name() -> str:
        return "bare"

    def version(self) -> str:
        return "1"

    async def setup(self, environment: BaseEnvironment) -> None:
        pass

    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        messages = [{"role": "user", "content": instruction}]
        while True:
            response = await CLIENT.post(f"{self.url}/chat/completions", json={"messages": messages})
            reply = response.raise_for_status().json()["choices"][0]["message"]
            [call] = reply["tool_calls"]
            result = await environment.exec(json.loads(call["function"]["arguments"])["command"])
            output = result.stdout or ""
            if output.startswith(SUBMIT_MARKER):
                return
            messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": output}]
