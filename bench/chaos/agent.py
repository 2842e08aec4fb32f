"""The program of the chaos trials. It never retries, so any error that reaches it shows in its exit code."""

import json
import os
import subprocess
from urllib.request import Request, urlopen

url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
schema = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
tools = [{"type": "function", "function": {"name": "bash", "parameters": schema}}]
messages = [{"role": "user", "content": "Keep the ledger."}]

while "COMPLETE_TASK" not in messages[-1]["content"]:
    answer = urlopen(
        Request(url, json.dumps({"messages": messages, "tools": tools}).encode(), key), timeout=30
    )
    reply = json.load(answer)["choices"][0]["message"]
    [call] = reply["tool_calls"]
    output = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
    messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": output}]
