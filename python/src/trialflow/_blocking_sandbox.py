from collections.abc import Mapping, Sequence
from typing import Any

from ._background import block_on
from ._results import Json, TrialResult
from ._sandbox import AsyncSandbox, CommandResult, LocalPath, User

SHOWN = ("id", "instruction", "system_prompt", "workdir", "step", "steps", "model_url", "api_key")


class Sandbox:
    """The blocking form of `AsyncSandbox`, made by `Client.sandbox`. Threads may share one."""

    id: str
    instruction: str
    system_prompt: str | None
    workdir: str
    step: int
    steps: int
    model_url: str
    api_key: str

    def __init__(self, box: AsyncSandbox) -> None:
        self._async = box

    def __getattr__(self, name: str) -> object:
        if name not in SHOWN:
            raise AttributeError(f"'Sandbox' object has no attribute {name!r}")
        return getattr(self._async, name)

    def __enter__(self) -> "Sandbox":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        block_on(self._async.start())

    def run(
        self,
        command: str,
        *,
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        stdin: str | bytes | None = None,
        separate_stderr: bool = False,
    ) -> CommandResult:
        return block_on(
            self._async.run(
                command,
                timeout=timeout,
                cwd=cwd,
                env=env,
                user=user,
                stdin=stdin,
                separate_stderr=separate_stderr,
            )
        )

    def write(self, path: str, content: str | bytes, *, user: User = None) -> None:
        block_on(self._async.write(path, content, user=user))

    def read(self, path: str, *, user: User = None) -> bytes:
        return block_on(self._async.read(path, user=user))

    def upload(self, source: LocalPath, path: str, *, user: User = None) -> None:
        block_on(self._async.upload(source, path, user=user))

    def download(self, path: str, target: LocalPath, *, user: User = None) -> None:
        block_on(self._async.download(path, target, user=user))

    def chat(self, messages: Sequence[Json], tools: Sequence[Json] | None = None) -> dict[str, Any]:
        return block_on(self._async.chat(messages, tools))

    def next_step(self) -> bool:
        return block_on(self._async.next_step())

    def submit(self) -> TrialResult:
        return block_on(self._async.submit())

    def close(self) -> None:
        block_on(self._async.close())
