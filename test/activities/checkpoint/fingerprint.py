"""Writes what a checkpoint must keep of each path under a folder, without the tools that checkpoints use."""

import hashlib
import json
import os
import stat
import sys

SKIPPED = {"proc", "sys", "dev", "state", "config.json", "kept"}
NETWORK_FILES = {"etc/hosts", "etc/hostname", "etc/resolv.conf"}
root, since = sys.argv[1], float(sys.argv[2])
os.chdir(root)
found: dict[str, list[object]] = {}
names: dict[tuple[int, int], list[str]] = {}


def visit(path: str) -> None:
    s = os.lstat(path)
    facts: list[object] = [s.st_mode, s.st_uid, s.st_gid, s.st_mtime_ns]
    if stat.S_ISLNK(s.st_mode):
        facts.append(os.readlink(path))
    elif s.st_ctime >= since:
        facts += [
            [name, os.getxattr(path, name).hex()] for name in os.listxattr(path) if name.startswith("user.")
        ]
    if stat.S_ISREG(s.st_mode):
        facts.append(s.st_size)
        if s.st_ctime >= since:
            with open(path, "rb") as file:
                facts.append(hashlib.sha256(file.read()).hexdigest())
            if s.st_nlink > 1:
                names.setdefault((s.st_dev, s.st_ino), []).append(path)
    if path not in NETWORK_FILES:
        found[path] = facts
    for name in os.listdir(path) if stat.S_ISDIR(s.st_mode) else []:
        visit(f"{path}/{name}")


for top in [*os.listdir("."), *(["dev/shm"] if root == "/" else [])]:
    if top not in SKIPPED and not top.startswith(".trialflow"):
        visit(top)
for group in names.values():
    for member in group:
        found[member].append(sorted(group))
with open(sys.argv[3], "w") as out:
    json.dump(found, out)
