"""A token engine that plays a different script for each trial of a batch."""

import json
import threading

from support import LIMIT_SEC, SOLVE, SUBMIT, Server

END = 266
"""<|im_end|> of the tiny tokenizer."""
SCRIPTS = {
    "solves": ["ls", SOLVE, SUBMIT],
    "misses": [SUBMIT],
    "times out": [SOLVE, "hold"],
    "breaks the verifier": ["echo exit >settings.sh", SUBMIT],
    "breaks the sandbox": ['mv "$PWD" "$PWD.gone"', SUBMIT],
    "fails": [SOLVE, "refuse"],
    "is aborted": [SOLVE, "cancel"],
}


def reply_ids(command):
    return [*f"```bash\n{command}\n```".encode(), END]


class ScriptedEngine(Server):
    """SGLang's /generate. Trials take `scripts` in the order in which they first ask."""

    def __init__(self, client):
        self.scripts = []
        self.script_of = {}
        self.sampling = []
        self._client = client
        self._turns = {}
        self._lock = threading.Lock()
        super().__init__(self._answer)

    def request(self, **fields):
        policy = {"api": "sglang", "base_url": self.url, "model": "tiny"}
        return {"agent": {"actions": "text"}, "policy": policy, **fields}

    def _answer(self, method, _path, headers, body):
        if method == "GET":
            return 404, {}
        id = headers["x-session-id"]
        with self._lock:
            if id not in self.script_of:
                self.script_of[id] = self.scripts.pop(0)
                self._turns[id] = iter(SCRIPTS[self.script_of[id]])
            self.sampling.append(json.loads(body)["sampling_params"])
        command = next(self._turns[id])
        if command == "refuse":
            return 401, {"error": "scripted"}
        if command == "cancel":
            self._client.cancel(id)
        if command in ("hold", "cancel"):
            self.closing.wait(LIMIT_SEC)
            return None
        sampled = [[-0.5, token, None] for token in reply_ids(command)]
        return 200, {"meta_info": {"finish_reason": {"type": "stop"}, "output_token_logprobs": sampled}}
