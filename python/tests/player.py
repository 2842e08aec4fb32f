"""A scripted policy for several groups at once, whatever the protocol in front of it."""

import base64
import json
import re
import shlex
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
from scripted import END, SCRIPTS, reply_ids
from support import LIMIT_SEC, SOLVE, SUBMIT

LAYERS, TOP_K = 3, 2
ROUTING = {"layers": LAYERS, "top_k": TOP_K}
PLAYS = SCRIPTS | {
    "cannot start": ["refuse"],
    "is interrupted": [SOLVE, "abort", SUBMIT],
    "is interrupted at once": ["abort", SOLVE, SUBMIT],
    "rambles": [SOLVE, "ramble"],
    "uses no tool": ["done"],
    "delegates": ["call delegate", f"call {SOLVE}", "done"],
}
SOLVED = [*reply_ids("ls"), *reply_ids(SOLVE), *reply_ids(SUBMIT)]
MISSED = reply_ids(SUBMIT)
EDIT = reply_ids(SOLVE)


def call_ids(command):
    call = json.dumps({"name": "bash", "arguments": {"command": command}})
    return [*f"<tool_call>\n{call}\n</tool_call>".encode(), END]


PROGRAM = {
    "name": "program",
    "command": shlex.join([sys.executable, "-I", str(Path(__file__).with_name("delegating.py"))]),
}
"""It plays "delegates" and "uses no tool"."""
TITLE, HELPED, DONE = ([*words, END] for words in (b"A greeting", b"Helped.", b"Done."))
DELEGATED = [*call_ids("delegate"), *call_ids(SOLVE), *DONE]
DELEGATED_ROWS = [TITLE, HELPED, HELPED, DELEGATED]


class Refusal(Exception):
    pass


def routing(rows):
    """Each row tells its position."""
    ids = np.arange(rows)[:, None, None] % 200 + np.arange(LAYERS * TOP_K).reshape(LAYERS, TOP_K)
    return ids.astype("<i4")


def packed(array):
    return base64.b64encode(array.tobytes()).decode()


def standardized(reward, rewards):
    return (reward - np.mean(rewards)) / (np.std(rewards, ddof=1) + 1e-6)


def expected_credit(trained, mode, strength):
    """For the trained tokens of "solves", whose one edit is worth 1."""
    if mode == "broadcast":
        return np.full(trained, strength)
    before = len(reply_ids("ls"))
    return np.pad(np.full(len(EDIT), strength * trained / len(EDIT)), (before, trained - before - len(EDIT)))


def expected_program_credit(row, total, mode, strength):
    """For the trained ids of one row of "delegates", in a trial that trains `total`."""
    if mode == "broadcast" or row != DELEGATED:
        return np.full(len(row), strength if mode == "broadcast" else 0)
    edit = len(call_ids(SOLVE))
    return np.pad(np.full(edit, strength * total / edit), (len(call_ids("delegate")), len(DONE)))


class Player:
    """Each group is a task of its own, whose trials take its scripts in the order in which they first ask."""

    def __init__(self, deployment, client):
        self.script_of = {}
        self._tasks = deployment.folder / "tasks"
        self._client = client
        self._groups = []
        self._turns = {}
        self._subagents = {}
        self._lock = threading.Lock()

    def task(self, *scripts):
        name = f"group-{len(self._groups):03}"
        shutil.copytree(self._tasks / "hello", self._tasks / name, dirs_exist_ok=True)
        (self._tasks / name / "instruction.md").write_text(f"Write hello.txt. #{len(self._groups)}#\n")
        self._groups.append(list(scripts))
        return name

    def own_prompt(self):
        """Another instruction for the latest task."""
        return f"Mine. #{len(self._groups) - 1}#"

    def reply(self, trial, prompt_ids, max_tokens):
        """The ids and the finish reason."""
        prompt = bytes(id for id in prompt_ids if id < 256)
        with self._lock:
            if trial not in self.script_of:
                group = re.search(rb"#(\d+)#", prompt)
                self.script_of[trial] = self._groups[int(group[1])].pop(0)
                self._turns[trial] = iter(PLAYS[self.script_of[trial]])
                self._subagents[trial] = threading.Barrier(2)
        if b"Give a title" in prompt and self.script_of[trial] != "cannot start":
            return TITLE, "stop"
        if b"Help with" in prompt:
            self._subagents[trial].wait(LIMIT_SEC)
            return HELPED, "stop"
        command = next(self._turns[trial])
        if command.startswith("call "):
            return call_ids(command.removeprefix("call ")), "stop"
        if command == "cancel":
            self._client.cancel(trial)
        if command in ("hold", "cancel"):
            self._client.wait(trial, timeout=LIMIT_SEC)
        if command in ("refuse", "hold", "cancel"):
            raise Refusal
        if command == "abort":
            return list(b"Hm, "), "abort"
        if command == "ramble":
            return [ord("z")] * max_tokens, "length"
        return DONE if command == "done" else reply_ids(command), "stop"
