"""A program for the sandbox. It asks for a title, and runs two subagents at once when told to "delegate"."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

INSTRUCTION = Path(os.environ["TRIALFLOW_INSTRUCTION_FILE"]).read_text()
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]


def ask(messages, **more):
    body = json.dumps({"messages": messages, **more}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    with urlopen(Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)) as answer:
        return json.load(answer)["choices"][0]["message"]


def user(words):
    return {"role": "user", "content": f"{words} {INSTRUCTION}"}


def run(command):
    if command != "delegate":
        return subprocess.getoutput(command)
    # The second's prompt is longer than verl's max_prompt_length.
    briefs = [[user("Help with one.")], [user("Help with two." + " And this." * 420)]]
    with ThreadPoolExecutor() as pool:
        return " ".join(reply["content"] for reply in pool.map(lambda brief: ask(brief, tools=TOOLS), briefs))


ask([user("Give a title.")])
messages = [user("Work.")]
while calls := (reply := ask(messages, tools=TOOLS)).get("tool_calls"):
    output = run(json.loads(calls[0]["function"]["arguments"])["command"])
    messages += [reply, {"role": "tool", "tool_call_id": calls[0]["id"], "content": output}, user("Go on.")]
