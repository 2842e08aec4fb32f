"""Runs mini-swe-agent's own agent and Docker environment, a trial for each policy URL, all at once.

Usage: mini_peer.py IMAGE plain|snapshot URL...
Its model is a bare HTTP call, so the peer is not charged for LiteLLM. Last, it prints the seconds taken.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment

Json = dict[str, Any]

SNAPSHOT = """export GIT_INDEX_FILE=/tmp/index
[ -e /tmp/index ] || { cp .git/index /tmp/index; git write-tree >/tmp/tree; }
git add -A && new=$(git write-tree) &&
  git diff-tree -r --name-only $(</tmp/tree) $new && echo $new >/tmp/tree"""


class ScriptedModel:
    def __init__(self, url: str) -> None:
        self.url = urlsplit(url)

    def query(self, messages: list[Json]) -> Json:
        connection = HTTPConnection(self.url.netloc)
        connection.request(
            "POST", f"{self.url.path}/chat/completions", json.dumps({"messages": messages}).encode()
        )
        message: Json = json.load(connection.getresponse())["choices"][0]["message"]
        connection.close()
        return message | {
            "extra": {"actions": [json.loads(message["tool_calls"][0]["function"]["arguments"])]}
        }

    def format_message(self, **fields: Any) -> Json:
        return fields

    def format_observation_messages(
        self, _message: Json, outputs: list[Json], _variables: Json
    ) -> list[Json]:
        if any(output["returncode"] != 0 for output in outputs):
            raise RuntimeError(outputs)
        return [{"role": "tool", "content": output["output"]} for output in outputs]

    def get_template_vars(self) -> Json:
        return {}

    def serialize(self) -> Json:
        return {}


class SnapshottingAgent(DefaultAgent):
    """Edit credit as first built: a second exec after every turn."""

    def step(self) -> list[Json]:
        messages: list[Json] = super().step()
        snapshot = self.env.execute({"command": SNAPSHOT})
        if snapshot["returncode"] != 0:
            raise RuntimeError(snapshot)
        return messages


def trial(image: str, kind: str, url: str) -> None:
    environment = DockerEnvironment(image=image, cwd="/app", timeout=300)
    try:
        agent = SnapshottingAgent if kind == "snapshot" else DefaultAgent
        agent(ScriptedModel(url), environment, system_template="", instance_template="{{task}}").run("Work.")
    finally:
        # Its own cleanup goes on in the background, where it would slow the next measure.
        subprocess.run(
            ["docker", "rm", "-f", environment.container_id], check=True, stdout=subprocess.DEVNULL
        )
        environment.container_id = None


if __name__ == "__main__":
    image, kind, *urls = sys.argv[1:]
    started = time.monotonic()
    with ThreadPoolExecutor(len(urls)) as pool:
        list(pool.map(lambda url: trial(image, kind, url), urls))
    print(time.monotonic() - started)
