"""Runs trials of a real model on llama-server, and recomputes their logprobs with transformers.

Exits with 1 unless every trial is scored, has several turns, and agrees within the tolerance.
"""

import argparse
import contextlib
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from trialflow import Client, Tokens, TrialResult

HERE = Path(__file__).resolve().parent
CONTEXT = 4096
START_LIMIT_SEC = 180


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face model's folder")
    parser.add_argument("gguf", type=Path, help="the same model, converted with --outtype f32")
    parser.add_argument("--program", action="store_true", help="run agent.py in the sandbox as the agent")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--reply-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tolerance", type=float, default=0.001, help="for each token, in nats")
    return parser.parse_args()


@contextlib.contextmanager
def serving(*command: object) -> Iterator[str]:
    """Yields the URL of a server on loopback, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as server:
        try:
            give_up_at = time.monotonic() + START_LIMIT_SEC
            while not healthy(url):
                if server.poll() is not None or time.monotonic() > give_up_at:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def healthy(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


def run_trials(args: argparse.Namespace) -> list[tuple[TrialResult, Tokens]]:
    # The default cache and flash attention are f16, whose rounding would hide a small fault.
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama = ["llama-server", "-m", args.gguf, "-t", args.threads, "-np", 4, "-c", 4 * CONTEXT, *exact]
    gateway = ["node", HERE.parents[1] / "dist/cli/main.js", "serve", "--max-concurrent", 4]
    folders = ["--tasks-dir", HERE / "tasks", "--tokenizers-dir", args.model.resolve().parent]
    with (
        tempfile.TemporaryDirectory() as data,
        serving(*llama) as engine,
        serving(*gateway, *folders, "--data-dir", data) as url,
    ):
        policy = {"api": "llamacpp", "base_url": engine, "model": args.model.resolve().name}
        sampling = {"temperature": 0.7, "max_tokens": args.reply_tokens}
        command = shlex.join(["python3", "-c", (HERE / "agent.py").read_text()])
        agent = {"name": "program", "command": command} if args.program else {"actions": "text"}
        requests = (
            {
                "task": "look-around",
                "agent": agent | {"max_turns": args.turns, "command_timeout_sec": 5},
                "policy": policy | {"sampling": sampling | {"seed": seed}},
                "limits": {"max_seq_len": CONTEXT},
            }
            for seed in range(args.trials)
        )
        client = Client(url)
        results = [result for _, result in client.as_completed(requests)]
        if failed := [result.error for result in results if result.status != "scored"]:
            sys.exit(f"{len(failed)} trials were not scored: {failed[0]}")
        return [(result, client.tokens(result.id)) for result in results]


def differences(model: PreTrainedModel, tokens: Tokens, drop: int | None = None) -> NDArray[np.float64]:
    """For each unmasked token, from one pass over the sequence, less the response token at `drop`."""
    keep = np.arange(len(tokens.response_ids)) != drop
    response = torch.from_numpy(tokens.response_ids[keep])
    ids = torch.cat([torch.from_numpy(tokens.prompt_ids), response])
    with torch.inference_mode():
        logits = model(ids[None, :-1], logits_to_keep=len(response)).logits[0]
    # llama.cpp reports logprobs from before the temperature.
    recomputed = logits.log_softmax(-1).gather(1, response[:, None])[:, 0].numpy()
    return np.abs(recomputed - tokens.response_logprobs[keep])[tokens.response_mask[keep] == 1]


def main() -> int:
    args = options()
    # As an exception, so that the servers are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results, sequences = zip(*run_trials(args), strict=True)
    torch.set_num_threads(args.threads)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    found = np.concatenate([differences(model, tokens) for tokens in sequences])
    # The control loses the token after the first reply, as a faulty junction would.
    control = [np.max(differences(model, tokens, tokens.turn_spans[0, 1])) for tokens in sequences]
    turns = [len(tokens.turn_spans) for tokens in sequences]
    replies = [tokens.response_ids[a:b].tolist() for tokens in sequences for a, b in tokens.turn_spans]
    drifting = sum(
        tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False) != ids for ids in replies
    )
    figures = {
        "Trials": len(results),
        "Turns": f"{sum(turns)} ({min(turns)} to {max(turns)} a trial)",
        "Commands run": sum(result.usage.commands for result in results if result.usage),
        "Replies rewritten": sum(r.raw.get("program", {}).get("rewritten_replies", 0) for r in results),
        "Replies cut by length": sum(ids[-1] != tokenizer.eos_token_id for ids in replies),
        "Replies that would re-encode differently": drifting,
        "Tokens in all": sum(len(tokens.prompt_ids) + len(tokens.response_ids) for tokens in sequences),
        "Sampled tokens": sum(map(len, replies)),
        "Compared (unmasked) tokens": len(found),
        "Largest absolute difference": f"{np.max(found):.2e}",
        "Mean absolute difference": f"{np.mean(found):.2e}",
        "Tolerance": f"{args.tolerance:.2e}",
        "Control: largest difference of each trial": f"{min(control):.2e} to {max(control):.2e}",
    }
    for name, value in figures.items():
        print(f"{name}: {value}")
    return 0 if min(turns) > 1 and np.max(found) <= args.tolerance < min(control) else 1


if __name__ == "__main__":
    sys.exit(main())
