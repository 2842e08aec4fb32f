"""A real deployment, a scripted policy and a proxy that injects faults, all on loopback."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOKEN = "s3cret/t0ken"
OPERATOR_SETTINGS = re.compile(r"TEMPORAL_|HARBOR_|AGENT_|OPENAI_|TRIALFLOW_(?!TEMPORAL_BIN)")
LIMIT_SEC = 120
"""It only ends a test that has already failed."""

SOLVE = "echo hello >hello.txt"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
HELLO_TASK = {
    "task.toml": 'version = "1.0"\n',
    "instruction.md": 'Write "hello" to hello.txt.\n',
    "environment/Dockerfile": "FROM buildpack-deps:bookworm-scm\nWORKDIR /app\n",
    "tests/test.sh": """#!/bin/bash
if [[ $(cat hello.txt) == hello ]]; then reward=1; else reward=0; fi
echo "$reward" >"$TRIALFLOW_LOGS_DIR/verifier/reward.txt"
""",
}


def eventually(probe):
    give_up_at = time.monotonic() + LIMIT_SEC
    while not (value := probe()):
        assert time.monotonic() < give_up_at, "gave up waiting"
        time.sleep(0.05)
    return value


class Deployment:
    """The worker is a process of its own, so that killing the gateway leaves the trials alone."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.port = 0
        for name, content in HELLO_TASK.items():
            path = folder / "tasks/hello" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        # Its ids 0 to 255 are the bytes.
        write = "require('./test/activities/policy/tokens/fixture').writeTokenizer(process.argv[1], 'chatml')"
        subprocess.run(
            ["node", "-r", "tsx/cjs", "-e", write, folder / "tokenizers/tiny"], cwd=ROOT, check=True
        )

    def start(self):
        worker_ready = self._spawn("worker ready", "worker")
        self.start_gateway()
        worker_ready()

    def start_gateway(self):
        ready = self._spawn(
            "gateway ready", "serve", "--no-worker", "--allow-task-upload", "--port", str(self.port)
        )
        self.gateway = self.processes[-1]
        self.url = ready()["url"]
        self.port = int(self.url.rpartition(":")[2])

    def kill_gateway(self):
        self.gateway.kill()
        self.gateway.wait()

    @property
    def temporal(self):
        return json.loads((self.folder / "data/temporal/server.json").read_text())

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
        # The embedded server outlives holders that are killed.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            os.kill(self.temporal["process"]["pid"], signal.SIGKILL)

    def _spawn(self, message, *args):
        log = self.folder / f"{len(self.processes)}-{args[0]}.log"
        env = {name: value for name, value in os.environ.items() if not OPERATOR_SETTINGS.match(name)}
        flags = ["--sandbox", "local", "--min-free-disk-mb", "0"]
        folders = ["--data-dir", self.folder / "data", "--tasks-dir", self.folder / "tasks"]
        folders += ["--tokenizers-dir", self.folder / "tokenizers"]
        with log.open("w") as output:
            process = subprocess.Popen(
                ["node", ROOT / "dist/cli/main.js", *args, *flags, *folders],
                env=env | {"TRIALFLOW_TOKEN": TOKEN},
                stdout=output,
                stderr=output,
            )
        self.processes.append(process)

        def logged():
            assert process.poll() is None, log.read_text()
            lines = log.read_text().split("\n")[:-1]
            return next((json.loads(line) for line in lines if f'"msg":"{message}' in line), None)

        return lambda: eventually(logged)


class Server(ThreadingHTTPServer):
    """`answer(method, path, headers, body)` gives (status, JSON), or None to hang up without a reply."""

    request_queue_size = 2048

    def __init__(self, answer):
        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                while "transfer-encoding" in self.headers:
                    size = int(self.rfile.readline(), 16)
                    body += self.rfile.read(size + 2)[:size]
                    if size == 0:
                        del self.headers["transfer-encoding"]
                if reply := answer(self.command, self.path, self.headers, body):
                    content = json.dumps(reply[1], separators=(",", ":")).encode()
                    with contextlib.suppress(ConnectionError):
                        self.send_response(reply[0])
                        self.send_header("content-type", "application/json")
                        self.send_header("content-length", str(len(content)))
                        self.end_headers()
                        self.wfile.write(content)

            do_GET = do_PUT = do_POST = do_DELETE = respond

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Policy(Server):
    """The model's name is its script: "solve", "refuse", "hold" (solves once released), or "alternate"."""

    def __init__(self):
        self.calls = []
        self.release = threading.Event()
        self._lock = threading.Lock()
        super().__init__(self._answer)

    def request(self, model="solve", **fields):
        return {"task": "hello", "policy": {"base_url": f"{self.url}/v1", "model": model}, **fields}

    def asked(self, model, times=1):
        eventually(lambda: self.calls.count((model, 0)) >= times)

    def _answer(self, _method, _path, _headers, body):
        if not body:
            return 404, {}
        chat = json.loads(body)
        model = chat["model"]
        turn = sum(message["role"] == "assistant" for message in chat["messages"])
        with self._lock:
            self.calls.append((model, turn))
            sample = self.calls.count((model, 0))
        if model == "refuse":
            return 401, {"error": "scripted"}
        if model == "hold":
            self.release.wait(LIMIT_SEC)
        command = SUBMIT if turn > 0 or (model == "alternate" and sample % 2 == 0) else SOLVE
        function = {"name": "bash", "arguments": json.dumps({"command": command})}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        return 200, {"choices": [{"message": message, "finish_reason": "tool_calls"}]}


class Proxy(Server):
    """In front of the gateway. `fault(method, forward)` answers in its place."""

    def __init__(self, deployment):
        self.fault = lambda _method, forward: forward()
        self.seen = []

        def answer(method, path, headers, body):
            def forward():
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", deployment.port)) as upstream:
                    upstream.request(method, path, body, dict(headers))
                    response = upstream.getresponse()
                    return response.status, json.load(response)

            self.seen.append((method, path, body))
            return self.fault(method, forward)

        super().__init__(answer)

    def sent(self, method):
        return [(path, body) for seen, path, body in self.seen if seen == method]
