"""Prints the milliseconds of each command from Python: through trialflow, then through `docker exec`."""

import json
import subprocess
import sys
import time

from trialflow import Client

url, task, count = sys.argv[1], sys.argv[2], int(sys.argv[3])


def times(run):
    found = []
    for n in range(count):
        start = time.perf_counter()
        if run(f"echo {n}") != f"{n}\n":
            sys.exit("A command gave the wrong output")
        found.append(1000 * (time.perf_counter() - start))
    return found


def docker(*args):
    return subprocess.check_output(["docker", *args], text=True)


with Client(url).sandbox(task) as box:
    ours = times(lambda command: box.run(command).output)
    box.submit()
container = docker("run", "--detach", "--rm", task, "sleep", "600").strip()
try:
    peer = times(lambda command: docker("exec", container, "bash", "-c", command))
finally:
    docker("rm", "--force", container)
print(json.dumps([ours, peer]))
