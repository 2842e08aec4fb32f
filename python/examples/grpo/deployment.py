"""A gateway and a worker as two processes, so that the worker can be killed."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

from trialflow import Client

CLI = Path(__file__).resolve().parents[3] / "dist/cli/main.js"
AGENT_CONFIG = Path(__file__).with_name("agent.yaml")
MULTI_TURN_CONFIG = Path(__file__).with_name("multi-turn.yaml")
START_LIMIT_SEC = 180


class Deployment:
    """`folder` holds tasks/ and tokenizers/, and gets the data directory and the logs."""

    def __init__(self, folder: Path, slots: int, multi_turn: bool = False) -> None:
        self._configs = [AGENT_CONFIG, MULTI_TURN_CONFIG] if multi_turn else [AGENT_CONFIG]
        self._folder = folder
        self._slots = slots
        self._token = secrets.token_hex(16)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self) -> Client:
        if not CLI.exists():
            sys.exit(f"{CLI} is missing. Run `npm install` in the repository first.")
        self._spawn("serve", "--no-worker", "--port", "0")
        self._spawn("worker", "--max-concurrent", str(self._slots))
        self._ready("worker")
        return Client(self._ready("serve")["url"], token=self._token)

    def kill_worker(self) -> None:
        """SIGKILL, and then a new worker on the same data directory, as a supervisor would start one."""
        self._processes["worker"].kill()
        self._processes["worker"].wait()
        self._spawn("worker", "--max-concurrent", str(self._slots))

    def close(self) -> None:
        for process in reversed(self._processes.values()):
            process.terminate()
            process.wait()

    def _spawn(self, command: str, *flags: str) -> None:
        folders = [f"--{name}-dir={self._folder / name}" for name in ("data", "tasks", "tokenizers")]
        configs = [f"--agent-config={config}" for config in self._configs]
        with (self._folder / f"{command}.log").open("a") as log:
            self._processes[command] = subprocess.Popen(
                ["node", CLI, command, *flags, *folders, *configs],
                env=os.environ | {"TRIALFLOW_TOKEN": self._token},
                stdout=log,
                stderr=log,
                # Ctrl-C then reaches only the trainer, which needs these to cancel its trials.
                start_new_session=True,
            )

    def _ready(self, command: str) -> dict[str, str]:
        give_up_at = time.monotonic() + START_LIMIT_SEC
        while True:
            log = (self._folder / f"{command}.log").read_text()
            for line in log.split("\n")[:-1]:
                if '"msg":"worker ready' in line or '"msg":"gateway ready' in line:
                    return json.loads(line)
            if self._processes[command].poll() is not None or time.monotonic() > give_up_at:
                sys.exit(f"`trialflow {command}` did not start:\n{log[-2000:]}")
            time.sleep(0.2)
