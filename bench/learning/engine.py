"""Serves the policy as SGLang's /generate, with a tokenizer whose tokens are bytes."""

import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from policy import Policy, draws
from tasks import reply

SPECIAL = ("<|im_start|>", "<|im_end|>")
END = 256 + SPECIAL.index("<|im_end|>")
TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path) -> None:
    # A byte-level vocabulary spells the bytes that cannot be printed with the characters from 256 on.
    hidden = [byte for byte in range(256) if byte < 33 or 127 <= byte <= 160 or byte == 173]
    vocabulary = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    tokenizer = {
        "added_tokens": [
            {"id": 256 + at, "content": text, "special": True} for at, text in enumerate(SPECIAL)
        ],
        **{"normalizer": None, "pre_tokenizer": level, "post_processor": None, "decoder": level},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    folder.mkdir(parents=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "eos_token": SPECIAL[1]})
    )


def _generate(policy: Policy, prompt: list[int], seed: int) -> list[tuple[float, int]]:
    """It reads only the last file's first line. The reply's first token bears the whole choice."""
    shown = re.findall(rb"# file (\d+) is of kind (-?\d+)", bytes(token for token in prompt if token < 256))
    file, kind = map(int, shown[-1])
    action = None if kind < 0 else int(policy.choose(kind, draws(seed, file))[0])
    logprob = 0.0 if action is None else math.log(policy.chances[kind, action])
    return [(0.0 if at else logprob, token) for at, token in enumerate([*reply(file, action), END])]


class Engine(ThreadingHTTPServer):
    """Set `policy` before the first request."""

    request_queue_size = 256
    policy: Policy

    def __init__(self) -> None:
        engine = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                self.send_error(404)

            def do_POST(self) -> None:
                asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
                sampled = _generate(
                    engine.policy, asked["input_ids"], asked["sampling_params"]["sampling_seed"]
                )
                self.send_response(200)
                self.end_headers()
                info = {"finish_reason": {"type": "stop"}, "output_token_logprobs": sampled}
                self.wfile.write(json.dumps({"meta_info": info}).encode())

            def log_message(self, *_: object) -> None:
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()
