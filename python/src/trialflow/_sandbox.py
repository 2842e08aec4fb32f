"""A trial whose loop is the caller's."""

import asyncio
import base64
import contextlib
import io
import itertools
import os
import threading
import time
import uuid
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from ._background import in_background
from ._errors import (
    ERROR_BY_CODE,
    BackstopError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    TrialEndedError,
    TrialflowError,
)
from ._gateway import Gateway, encode
from ._requests import merged
from ._results import Json, TrialResult, trial_result
from ._runs import POLL_SEC, Runs

User = str | int | None
LocalPath = str | os.PathLike[str]


@dataclass(frozen=True)
class CommandResult:
    output: str
    """With standard error in it, unless that was asked for apart. Past 512 KiB it loses its middle."""
    returncode: int
    """-1 after a timeout."""
    timed_out: bool
    stderr: str | None = None


class AsyncSandbox:
    """Made by `AsyncClient.sandbox`. Calls may overlap, and each rides out an outage.

    Once the agent has ended, as at a limit, calls raise TrialEndedError, and `submit` gives the result.
    """

    instruction: str
    system_prompt: str | None
    workdir: str

    def __init__(self, gateway: Gateway, trials: Runs, request: Json | None, id: str | None) -> None:
        self.id = str(uuid.uuid4()) if id is None else id
        self.step, self.steps = 0, 1
        self._gateway, self._trials, self._path = gateway, trials, trials.path(self.id)
        self._request = None if request is None else merged({"agent": {"name": "external"}}, request)
        self._numbers = itertools.count()
        self._give_up_at: float | None = None
        self._settled = threading.Event()
        self._is_closed = self._has_ended = False

    @property
    def model_url(self) -> str:
        """The base URL for an OpenAI client. Anthropic's takes it without its "/v1"."""
        return f"{self._gateway.url}{self._path}/model/v1"

    @property
    def api_key(self) -> str:
        """For `model_url`. It is the gateway's token, so keep it out of the sandbox."""
        return self._gateway.token or "none"

    async def __aenter__(self) -> "AsyncSandbox":
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Starts the trial, unless it is joining one, and waits for its sandbox."""
        if self._give_up_at is not None:
            return
        if self._request is not None:
            await self._trials.submit(self._request, self.id)
        self._give_up_at = time.monotonic() + self._trials.backstop_of(self._request or {})
        # On a thread of its own, because a caller that is sampling may block its event loop.
        keeper = in_background(_keep(self._gateway, self._trials, self.id, self._settled))
        self._stop_keeping = weakref.finalize(self, keeper.cancel)
        try:
            await self._enter(None)
        except BaseException as error:
            # It has ended, is another agent's, or does not exist.
            if isinstance(error, ConflictError | NotFoundError):
                self._settled.set()
            await self.close()
            raise

    async def run(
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
        """Runs bash source, exactly once. The default `timeout` is agent.command_timeout_sec."""
        order = _given(command=command, timeout_sec=timeout, cwd=cwd, env=env, user=user)
        if isinstance(stdin, bytes):
            order["stdin_base64"] = base64.b64encode(stdin).decode()
        elif stdin is not None:
            order["stdin"] = stdin
        if separate_stderr:
            order["separate_stderr"] = True
        answer = await self._held("PUT", f"/commands/{next(self._numbers)}", self.step, encode(order))
        return CommandResult(
            answer["output"], answer["returncode"], answer["timed_out"], answer.get("stderr")
        )

    async def write(self, path: str, content: str | bytes, *, user: User = None) -> None:
        """Makes the file's folder too. Like `read`, it raises Python's own errors for files."""
        await self._file("PUT", path, user, body=content.encode() if isinstance(content, str) else content)

    async def read(self, path: str, *, user: User = None) -> bytes:
        sink = io.BytesIO()
        await self._file("GET", path, user, sink=sink)
        return sink.getvalue()

    async def upload(self, source: LocalPath, path: str, *, user: User = None) -> None:
        """Streams a file of this machine into the sandbox."""
        with open(source, "rb") as file:
            await self._file("PUT", path, user, body=file)

    async def download(self, path: str, target: LocalPath, *, user: User = None) -> None:
        """Streams a file out. `target` is replaced only once it has all arrived."""
        draft = f"{os.fspath(target)}.{uuid.uuid4().hex[:8]}"
        try:
            with open(draft, "wb") as file:
                await self._file("GET", path, user, sink=file)
            os.replace(draft, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(draft)

    async def chat(self, messages: Sequence[Json], tools: Sequence[Json] | None = None) -> dict[str, Any]:
        """The policy's next message. Send the whole conversation each time."""
        body, key = encode(_given(messages=messages, tools=tools)), {"idempotency-key": uuid.uuid4().hex}
        reply = await self._call(
            "POST", "/model/v1/chat/completions", {"step": self.step}, body=body, headers=key
        )
        data = reply.json()
        # After a long wait, the status had to go out before the answer was known.
        if "error" in data:
            raise ERROR_BY_CODE.get(data["error"]["code"], InvalidRequestError)(data["error"]["message"])
        return dict(data["choices"][0]["message"])

    async def next_step(self) -> bool:
        """Has this step of the task verified. Gives whether another has begun, with its own `instruction`."""
        if self._settled.is_set():
            return False
        await self._call("POST", "/submit", {"step": self.step})
        if self.step + 1 < self.steps:
            with contextlib.suppress(TrialEndedError):
                await self._enter(self.step + 1)
                return True
        self._settled.set()
        return False

    async def submit(self) -> TrialResult:
        """Has this step and any later ones verified. It also gives the result of a trial that has ended."""
        while await self.next_step():
            pass
        return trial_result(await self._trials.wait(self.id, max(self._left_sec(), POLL_SEC)))

    async def close(self) -> None:
        """Cancels the trial, unless it was submitted or its agent has ended."""
        if self._give_up_at is None:
            return
        try:
            # A cancel would turn the policy's score into a null, so any later steps are verified as they are.
            if self._has_ended:
                while await self.next_step():
                    pass
        finally:
            is_open, self._is_closed = not self._settled.is_set(), True
            self._settled.set()
            self._stop_keeping()
            if is_open:
                await self._trials.abandon(self.id)

    async def _enter(self, step: int | None) -> None:
        briefing = await self._held("GET", "/sandbox", step)
        self.instruction, self.system_prompt = briefing["instruction"], briefing["system_prompt"]
        self.workdir, self.step, self.steps = briefing["workdir"], briefing["step"], briefing["steps"]
        self._numbers, self._has_ended = itertools.count(briefing["next_command"]), False

    async def _file(self, method: str, path: str, user: User, **content: bytes | BinaryIO) -> None:
        await self._call(method, "/files", _given(path=path, user=user, step=self.step), **content)

    async def _held(self, method: str, route: str, step: int | None, body: bytes | None = None) -> Json:
        """Asks again each time that the gateway has held the request for a while."""
        while True:
            reply = await self._call(method, route, _given(step=step, wait=POLL_SEC), body=body)
            if reply.status_code != 202:
                return dict(reply.json())

    async def _call(self, method: str, route: str, params: Json, **options: Any) -> Any:
        left = self._left_sec()
        if self._is_closed:
            raise TrialEndedError(f'The sandbox of "{self.id}" is closed.')
        if left <= 0:
            raise BackstopError(f'The trial "{self.id}" has passed its backstop.')
        hold = POLL_SEC if "wait" in params else left
        try:
            return await self._gateway.call(
                method, self._path + route, params=params, patience=left, hold=hold, **options
            )
        except TrialEndedError:
            self._has_ended = True
            raise

    def _left_sec(self) -> float:
        if self._give_up_at is None:
            raise TrialflowError("The sandbox has not started. Use it in a `with` block, or call `start`.")
        return self._give_up_at - time.monotonic()


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


async def _keep(gateway: Gateway, trials: Runs, id: str, settled: threading.Event) -> None:
    """Shows that the owner is there. It is cancelled when the sandbox is dropped, or Python exits."""
    try:
        while not settled.is_set():
            try:
                briefing = await gateway.json(
                    "GET", f"{trials.path(id)}/sandbox", params={"wait": POLL_SEC}, hold=POLL_SEC
                )
            except (ConflictError, NotFoundError):
                return
            except TrialflowError:
                briefing = {}
            await asyncio.sleep(briefing.get("idle_timeout_sec", 4) / 4)
    except asyncio.CancelledError:
        if not settled.is_set():
            await trials.abandon(id)
        raise
