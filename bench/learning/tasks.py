"""Generated repair tasks. The agent is shown one file a turn, and may leave it alone or set its mode."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FAMILIES = ("independent", "together", "either")
BUG_KINDS, HEALTHY_KINDS = 8, 8
"""What a file's first line shows. The first kinds are those of bugs."""
MODES = 4
LOOKS = ("wc -l {file}", "tail -1 {file}")
EDITS = ("sed -i 's/^mode=.*/mode={mode}/' {file}", "sed -i.bak 's/^mode=.*/mode={mode}/' {file}")
"""The second leaves a scratch file, which the last turn removes."""
ACTIONS = len(LOOKS) + MODES * len(EDITS)
SUBMIT = "rm -f src/*.bak; echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"

VERIFIER = """#!/bin/bash
# Each line of `rules` is a test's group, its name, and a condition on the files.
is() { [[ $(<"src/$1.sh") == *"mode=$2" ]]; }
declare -A passed=() failed=([F]=0 [P]=0)
while read -r group name condition; do
  if eval "$condition"; then passed[$group]+=,\\"$name\\"; else ((failed[$group]++)); fi
done <"${TRIALFLOW_TESTS_DIR:-/tests}/rules"
((failed[F] + failed[P] == 0)) && resolved=true reward=1 || resolved=false reward=0
cd "${TRIALFLOW_LOGS_DIR:-/logs}/verifier" || exit
status='{"FAIL_TO_PASS": {"success": [%s]}, "PASS_TO_PASS": {"success": [%s]}}'
printf "{\\"resolved\\": $resolved, \\"tests_status\\": $status}" \\
  "${passed[F]#,}" "${passed[P]#,}" >report.json
printf '{"reward": %s, "unfixed": %s, "broken": %s}' "$reward" "${failed[F]}" "${failed[P]}" >reward.json
"""


def mode_of(action: int) -> int | None:
    return None if action < len(LOOKS) else (action - len(LOOKS)) % MODES


def leaves_scratch(action: int) -> bool:
    return action >= len(LOOKS) + MODES


def reply(file: int, action: int | None) -> bytes:
    """A candidate command, which also shows the next file. Without an action, the one that submits."""
    command = SUBMIT
    if action is not None:
        template = LOOKS[action] if mode_of(action) is None else EDITS[leaves_scratch(action)]
        command = template.format(file=f"src/{file:02}.sh", mode=mode_of(action))
        command += f"; head -1 src/{file + 1:02}.sh"
    return f"```bash\n{command}\n```".encode()


def utility(unfixed: float, tests: int, broken: float) -> float:
    """Credit's U, at its default weights."""
    return (unfixed + broken == 0) + 0.5 * (tests - unfixed) / tests - 0.5 * (broken > 0)


@dataclass(frozen=True)
class Task:
    name: str
    kinds: tuple[int, ...]
    """Of the files, in the order they are shown."""
    telling: tuple[int, ...]
    """For each file, the mode that mends it if it has a bug, or else breaks it. Any other changes no test."""
    tests: tuple[tuple[int, ...], ...]
    """The failing tests, each with the files that it depends on."""
    needs_all: bool
    """Whether a test of two files needs both mended, or either."""

    @property
    def turns(self) -> int:
        return len(self.kinds) + 1

    def write(self, folder: Path) -> None:
        """As a Harbor task."""
        headers = [f"# file {at} is of kind {kind}\n" for at, kind in enumerate([*self.kinds, -1])]
        joint = " && " if self.needs_all else " || "
        rules = [
            f"F fix{at} " + joint.join(f"is {file:02} {self.telling[file]}" for file in files)
            for at, files in enumerate(self.tests)
        ]
        healthy = [file for file, kind in enumerate(self.kinds) if kind >= BUG_KINDS]
        rules += [f"P keep{file} ! is {file:02} {self.telling[file]}" for file in healthy]
        names = {group: [rule.split()[1] for rule in rules if rule[0] == group] for group in "FP"}
        files = {
            "task.toml": "",
            "instruction.md": f"Mend the files in src, and break none. The first is:\n{headers[0]}",
            "environment/Dockerfile": "FROM buildpack-deps:bookworm-scm\nWORKDIR /app\nCOPY src src\n",
            **{f"environment/src/{at:02}.sh": f"{header}mode=unset\n" for at, header in enumerate(headers)},
            "tests/test.sh": VERIFIER,
            "tests/rules": "".join(f"{rule}\n" for rule in rules),
            "tests/config.json": json.dumps({"FAIL_TO_PASS": names["F"], "PASS_TO_PASS": names["P"]}),
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def generate(family: str, turns: int, world: int, count: int) -> list[Task]:
    """Tasks of one `world`, which says what mode mends or breaks each kind. That is what is learnt."""
    random = np.random.default_rng([world, turns, FAMILIES.index(family)])
    telling = random.integers(MODES, size=BUG_KINDS + HEALTHY_KINDS)
    tasks = []
    for number in range(count):
        kinds = BUG_KINDS + random.integers(HEALTHY_KINDS, size=turns - 1)
        bugs = random.choice(
            turns - 1, 2 + number % 2 if family == "independent" else 3, replace=False
        ).tolist()
        kinds[bugs] = random.choice(BUG_KINDS, len(bugs), replace=False)
        tests = [(file,) for file in bugs] if family == "independent" else [tuple(bugs[:2]), (bugs[2],)]
        name = f"{family}-{turns}-{world}-{number}"
        tasks.append(
            Task(
                name, tuple(kinds.tolist()), tuple(telling[kinds].tolist()), tuple(tests), family != "either"
            )
        )
    return tasks
