"""File chores that take one command each, written as Harbor tasks. They share one image."""

import random
import shlex
from itertools import permutations, product
from pathlib import Path

NAMES = ["notes", "todo", "report", "draft", "budget", "index", "songs", "plan", "data", "menu", "log", "map"]
CHORES = {
    "remove": ("Remove the file {0}.txt.", "[ ! -e {0}.txt ]"),
    "rename": ("Rename {0}.txt to {0}.old.", "[ ! -e {0}.txt ] && grep -qx {0} {0}.old"),
    "folder": ("Create a directory named {0}.", "[ -d {0} ]"),
}
DOCKERFILE = f"""FROM buildpack-deps:bookworm-scm
WORKDIR /app
RUN for name in {" ".join(NAMES)}; do echo $name >$name.txt; done
"""
# The other files must be left alone, or `rm *` would solve a third of the tasks.
TEST = """#!/bin/bash
cd /app
reward=1
{check} || reward=0
for name in {others}; do [[ $(<$name.txt) == $name ]] || reward=0; done
echo $reward >/logs/verifier/reward.txt
"""
COPY = ("Copy {0}.txt to {0}.bak.", "grep -qx {0} {0}.txt && grep -qx {0} {0}.bak")
# No directory is asked for: an empty one is not in a patch, so credit could not judge it.
EDITS = [CHORES["remove"], CHORES["rename"], COPY]
LISTS = 100
LIST_TEST = """#!/bin/bash
cd /app
count=0
for check in {checks}; do eval "$check" && ((++count)); done
for name in {others}; do [[ $(<$name.txt) == $name ]] || count=0; done
awk "BEGIN {{ print $count / {total} }}" >/logs/verifier/reward.txt
"""


def write_tasks(folder: Path) -> list[str]:
    """Returns their names, in an order in which the chores take turns."""
    tasks = []
    for name in NAMES:
        for chore, (instruction, check) in CHORES.items():
            test = TEST.format(check=check.format(name), others=_others(name))
            tasks.append(_write(folder / f"{chore}-{name}", instruction.format(name), test))
    return tasks


def write_lists(folder: Path) -> list[str]:
    """Tasks with a line for each of `EDITS`, each on its own file. The reward is the share that is done."""
    lists = list(product(permutations(EDITS), permutations(NAMES, len(EDITS))))
    tasks = []
    for number, (chores, names) in enumerate(random.Random(0).sample(lists, LISTS)):
        asked = [words.format(name) for (words, _), name in zip(chores, names, strict=True)]
        checks = [check.format(name) for (_, check), name in zip(chores, names, strict=True)]
        test = LIST_TEST.format(checks=shlex.join(checks), others=_others(*names), total=len(EDITS))
        tasks.append(_write(folder / f"list-{number}", "\n".join(asked), test))
    return tasks


def _others(*names: str) -> str:
    return " ".join(other for other in NAMES if other not in names)


def _write(task: Path, instruction: str, test: str) -> str:
    files = {
        "task.toml": 'version = "1.0"\n',
        "instruction.md": instruction,
        "environment/Dockerfile": DOCKERFILE,
        "tests/test.sh": test,
    }
    for path, text in files.items():
        (task / path).parent.mkdir(parents=True, exist_ok=True)
        (task / path).write_text(text)
    return task.name
