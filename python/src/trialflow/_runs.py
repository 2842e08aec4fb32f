"""The life of a trial or a group: submit it once, wait for it, and cancel it when its caller leaves."""

import contextlib
import os
import time
import uuid
from collections.abc import Mapping
from typing import Literal
from urllib.parse import quote

from ._errors import (
    ERROR_BY_STATUS,
    BackstopError,
    InvalidRequestError,
    NotFoundError,
    TrialflowError,
    UnavailableError,
)
from ._gateway import Gateway, encode, log
from ._results import Json, is_final
from ._settings import seconds
from ._tasks import despite_cancellation
from ._upload import upload_task

POLL_SEC = 45
"""Under the 60 s after which many proxies drop a silent request."""
CANCEL_PATIENCE_SEC = 15
NOT_OURS_TO_CANCEL: tuple[type[BaseException], ...] = (*ERROR_BY_STATUS.values(), GeneratorExit)
"""A refusal started nothing, a conflicting id is another caller's, and a closed coroutine cannot wait."""


class Runs:
    def __init__(self, gateway: Gateway, kind: Literal["trial", "group"], backstop: float) -> None:
        self._gateway = gateway
        self._kind = kind
        self._backstop = backstop

    def path(self, id: str) -> str:
        # These would name another route. The gateway judges the rest.
        if not id.strip("."):
            raise InvalidRequestError(f"Invalid id {id!r}")
        return f"/v1/{self._kind}s/{quote(id, safe='')}"

    async def get(self, id: str) -> Json:
        return await self._gateway.json("GET", self.path(id))

    async def cancel(self, id: str) -> Json:
        return await self._gateway.json("DELETE", self.path(id))

    async def submit(self, request: Json, id: str | None) -> Json:
        id = str(uuid.uuid4()) if id is None else id
        if isinstance(request.get("task"), os.PathLike):
            request = {**request, "task": await upload_task(self._gateway, request["task"])}
        body, backstop = self._encode(request)
        try:
            return await self._gateway.json("PUT", self.path(id), body=body, patience=backstop)
        except NOT_OURS_TO_CANCEL:
            raise
        except BaseException as error:
            if self._gateway.has_answered or not isinstance(error, UnavailableError):
                await self.abandon(id)
            raise

    async def wait(self, id: str, timeout: float | None) -> Json:
        timeout = self._backstop if timeout is None else seconds("timeout", timeout)
        give_up_at = time.monotonic() + timeout
        outage = None
        while (left := give_up_at - time.monotonic()) > 0:
            # A held first request could not be told from an address where nothing answers.
            hold = min(POLL_SEC, left) if self._gateway.has_answered else 0
            try:
                state = await self._gateway.json(
                    "GET", self.path(id), params={"wait": f"{hold:.3f}"}, patience=left, hold=hold
                )
            except UnavailableError as error:
                if not self._gateway.has_answered:
                    raise
                outage = error
                break
            if is_final(state):
                return state
        raise TimeoutError(f'The {self._kind} "{id}" gave no result within {timeout:g} s.') from outage

    async def run(self, request: Json, id: str | None) -> Json:
        backstop = self.backstop_of(request)
        state = await self.submit(request, id)
        if is_final(state):
            return state
        # The backstop starts here, after the gateway's own clock, however long submitting took.
        # Had it started earlier, the client could give up on a trial that is still within its deadline.
        try:
            return await self.wait(state["id"], backstop)
        except TimeoutError as error:
            last = await self.abandon(state["id"])
            # It had finished, and only the news was late.
            if last and is_final(last) and last["status"] != "aborted":
                return last
            outcome = "It was cancelled." if last else "It could not be cancelled, and ends at its deadline."
            raise BackstopError(f"{error} {outcome}") from error.__cause__
        except (NotFoundError, GeneratorExit):
            raise
        except BaseException:
            await self.abandon(state["id"])
            raise

    def backstop_of(self, request: Json) -> float:
        limits = request.get("limits")
        if isinstance(limits, Mapping) and "client_timeout_sec" in limits:
            return seconds("limits.client_timeout_sec", limits["client_timeout_sec"])
        return self._backstop

    def _encode(self, request: Json) -> tuple[bytes, float]:
        backstop = self.backstop_of(request)
        limits = request.get("limits", {})
        if isinstance(limits, Mapping):
            request = {**request, "limits": {**limits, "client_timeout_sec": backstop}}
        return encode(request), backstop

    async def abandon(self, id: str) -> Json | None:
        """Cancels on the way out of another error, so it raises none of its own."""
        give_up_at = time.monotonic() + CANCEL_PATIENCE_SEC

        async def delete() -> Json | None:
            try:
                # The gateway remembers the cancel of an unknown id, in case its PUT is still on the way.
                with contextlib.suppress(NotFoundError):
                    patience = give_up_at - time.monotonic()
                    return await self._gateway.json("DELETE", self.path(id), patience=patience)
            except TrialflowError as error:
                log.warning('Could not cancel the %s "%s": %s', self._kind, id, error)
            return None

        return await despite_cancellation(delete)
