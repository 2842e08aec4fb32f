"""A program that rewrites each reply, as real ones do, so its history cannot just be encoded again."""

import json
import os
import re
import subprocess
from pathlib import Path
from urllib.request import Request, urlopen

url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
messages = [{"role": "user", "content": Path(os.environ["TRIALFLOW_INSTRUCTION_FILE"]).read_text()}]

while True:
    answer = urlopen(Request(url, json.dumps({"messages": messages}).encode(), key))
    text = json.load(answer)["choices"][0]["message"]["content"]
    block = re.search(r"```bash\n(.*?)```", text, re.DOTALL)
    command = ["timeout", "5", "bash", "-c", block[1] if block else "echo Reply with one bash block."]
    output = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    messages += [
        {"role": "assistant", "content": " ".join(text.split())},
        {"role": "user", "content": output[:500]},
    ]
