"""Sends a task's folder to the gateway, unless the store has it already."""

import asyncio
import collections
import hashlib
import os
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from ._background import in_background
from ._errors import InvalidRequestError, NotFoundError
from ._gateway import Gateway, log

PATIENCE_SEC = 900

_digests: dict[Path, tuple[int, str]] = {}
"""For each folder, its fingerprint when it was last packed, and the digest of that tar."""
_locks: collections.defaultdict[tuple[int, Path], asyncio.Lock] = collections.defaultdict(asyncio.Lock)


async def upload_task(gateway: Gateway, folder: str | os.PathLike[str]) -> str:
    # On one loop, so that the samples of a task share one upload whichever thread they come from.
    return await asyncio.wrap_future(in_background(_upload(gateway, Path(folder).resolve())))


async def _upload(gateway: Gateway, folder: Path) -> str:
    if not (folder / "task.toml").is_file():
        raise InvalidRequestError(f"{folder} has no task.toml. Give a Harbor task's folder.")
    async with _locks[os.getpid(), folder]:
        entries, fingerprint = await asyncio.to_thread(_survey, folder)
        known, digest = _digests.get(folder, (None, ""))
        if known == fingerprint and (name := await _stored(gateway, digest)):
            return name
        with tempfile.TemporaryFile() as archive:
            digest = await asyncio.to_thread(_pack, entries, archive)
            _digests[folder] = (fingerprint, digest)
            if name := await _stored(gateway, digest):
                return name
            reply = await gateway.json(
                "PUT", "/v1/tasks", body=archive, patience=PATIENCE_SEC, hold=PATIENCE_SEC
            )
        for warning in reply["warnings"]:
            log.warning("%s: %s", folder, warning)
        return str(reply["task"])


async def _stored(gateway: Gateway, digest: str) -> str | None:
    try:
        return str((await gateway.json("GET", f"/v1/tasks/sha256:{digest}"))["task"])
    except NotFoundError:
        return None


def _survey(folder: Path) -> tuple[dict[str, Path], int]:
    """By their names in the tar. Tasks often share a part through a link at the top, so it is followed."""
    entries = {}
    for top in folder.iterdir():
        if top.name != ".git" and top.exists():
            real = entries[top.name] = top.resolve()
            entries |= {f"{top.name}/{path.relative_to(real).as_posix()}": path for path in real.rglob("*")}
    entries = dict(sorted(entries.items()))
    stats = {name: path.lstat() for name, path in entries.items()}
    return entries, hash(tuple((name, s.st_ino, s.st_size, s.st_ctime_ns) for name, s in stats.items()))


def _pack(entries: dict[str, Path], archive: IO[bytes]) -> str:
    """The same content gives the same bytes on any machine."""

    def anonymous(info: tarfile.TarInfo) -> tarfile.TarInfo:
        info.uid, info.gid, info.uname, info.gname, info.mtime = 0, 0, "", "", 0
        return info

    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, path in entries.items():
            tar.add(path, name, recursive=False, filter=anonymous)
    archive.seek(0)
    digest = hashlib.sha256()
    while chunk := archive.read(2**20):
        digest.update(chunk)
    return digest.hexdigest()
