import json
import os
import subprocess
from pathlib import Path
from urllib.request import Request, urlopen

url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
schema = {"type": "object", "properties": {"command": {"type": "string"}}}
tools = [{"type": "function", "function": {"name": "bash", "parameters": schema}}]
messages = [{"role": "user", "content": Path(os.environ["TRIALFLOW_INSTRUCTION_FILE"]).read_text()}]

while messages[-1]["role"] != "assistant":
    body = json.dumps({"messages": messages, "tools": tools}).encode()
    reply = json.load(urlopen(Request(url, body, key)))["choices"][0]["message"]
    messages.append(reply)
    for call in reply.get("tool_calls", []):
        command = json.loads(call["function"]["arguments"])["command"]
        output = subprocess.getoutput(command, errors="replace")
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output[-10_000:]})
