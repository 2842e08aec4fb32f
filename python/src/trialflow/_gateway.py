"""HTTP with retries. Every route that the client uses is safe to repeat."""

import asyncio
import functools
import itertools
import json
import logging
import random
import socket
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from typing import IO, Any

import httpx

from ._errors import ERROR_BY_CODE, ERROR_BY_STATUS, TrialflowError, UnavailableError
from ._tasks import within

log = logging.getLogger("trialflow")

CALL_PATIENCE_SEC = 60
"""How long a call that does not wait for a result rides out an outage."""
REPLY_TIMEOUT_SEC = 60
MAX_PAUSE_SEC = 4
MAX_INTERNAL_ERRORS = 8
"""A 500 may be a hiccup of the store, which is worth a few tries, or a bug, which is not worth hours."""
FROM_A_PROXY = (502, 504)
TRY_LATER = (408, 429, 503, *FROM_A_PROXY)

_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _KEEPALIVE.items()
    if hasattr(socket, name)
]


class Gateway:
    def __init__(self, url: str, token: str | None, connect_timeout: float) -> None:
        self.url = url
        self.has_answered = False
        self.token = token
        self._connect_timeout = connect_timeout
        self._in_outage = False

    async def json(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        response = await self.call(method, path, **options)
        try:
            data: dict[str, Any] = response.json()
        except ValueError:
            raise TrialflowError(f"{self.url} did not answer with JSON. Is it a trialflow gateway?") from None
        return data

    async def call(
        self,
        method: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        body: bytes | IO[bytes] | None = None,
        sink: IO[bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        patience: float = CALL_PATIENCE_SEC,
        hold: float = 0,
    ) -> httpx.Response:
        """Tries for `patience` seconds. The gateway may take `hold` seconds on purpose.

        A `body` that is a file is streamed from its start, and the answer into any `sink`.
        """
        headers = self._headers() | dict(headers or {})
        started = time.monotonic()
        give_up_at = started + patience
        internal_errors = 0
        for attempt in itertools.count():
            limit = hold + (REPLY_TIMEOUT_SEC if self.has_answered else self._connect_timeout)
            pause = min(0.1 * 2 ** min(attempt, 10), MAX_PAUSE_SEC)
            content = body if body is None or isinstance(body, bytes) else _chunks(body)
            request = httpx.Request(method, self.url + path, params=params, content=content, headers=headers)
            try:
                response = await within(min(limit, give_up_at - time.monotonic()), _exchange(request, sink))
            except _LocalFileError as error:
                raise error.args[0] from None
            except (httpx.TransportError, OSError) as error:
                problem = str(error) or type(error).__name__
            else:
                status = response.status_code
                self.has_answered |= status not in FROM_A_PROXY
                if response.is_success:
                    self._in_outage = False
                    return response
                if status in ERROR_BY_STATUS:
                    raise ERROR_BY_CODE.get(_code(response), ERROR_BY_STATUS[status])(self._message(response))
                problem = f"{status}: {self._message(response)}"
                internal_errors += status == 500
                if status not in (*TRY_LATER, 500) or internal_errors == MAX_INTERNAL_ERRORS:
                    raise TrialflowError(f"{self.url} answered {problem}")
                asked = response.headers.get("retry-after", "")
                pause = max(pause, int(asked) if asked.isdecimal() else 0)

            # One failure proves nothing: the caller may have kept the event loop busy all that time.
            if not self.has_answered and attempt > 0 and time.monotonic() - started > self._connect_timeout:
                raise UnavailableError(
                    f"Nothing has answered at {self.url} ({problem}). "
                    "Start `trialflow serve` there, or correct the URL (TRIALFLOW_URL)."
                )
            if not self._in_outage and time.monotonic() < give_up_at:
                self._in_outage = True
                log.warning("The gateway at %s is unavailable (%s). Retrying.", self.url, problem)
            # At random, so that a restarted gateway is not met by every trial at once.
            await asyncio.sleep(min(pause * random.uniform(1, 1.5), give_up_at - time.monotonic()))
            if time.monotonic() >= give_up_at:
                break
        raise UnavailableError(f"Gave up on {self.url} after {patience:.0f} s ({problem}).")

    def _headers(self) -> dict[str, str]:
        headers = {"content-type": "application/json", "connection": "close"}
        return headers | {"authorization": f"Bearer {self.token}"} if self.token else headers

    def _message(self, response: httpx.Response) -> str:
        try:
            return str(response.json()["error"]["message"])
        except (ValueError, LookupError, TypeError):
            # Not the gateway's own reply, and a proxy's page can quote the request's headers.
            return f"{response.reason_phrase}, in a reply from {self.url} that is not trialflow's"


def encode(value: object) -> bytes:
    return json.dumps(value, default=_plain, allow_nan=False).encode()


def _plain(value: Any) -> Any:
    """Trainers' requests hold numpy numbers and configuration mappings."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A request cannot hold a {type(value).__name__}: it is sent as JSON.")


def _code(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["code"])
    except (ValueError, LookupError, TypeError):
        return ""


class _LocalFileError(Exception):
    """Carries an error of this machine's disk past the retries, which would take it for the network's."""


async def _chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    try:
        file.seek(0)
        while chunk := file.read(2**20):
            yield chunk
    except OSError as error:
        raise _LocalFileError(error) from error


async def _pour(response: httpx.Response, sink: IO[bytes]) -> None:
    try:
        sink.seek(0)
        sink.truncate()
        async for chunk in response.aiter_bytes():
            sink.write(chunk)
    except OSError as error:
        raise _LocalFileError(error) from error


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def _exchange(request: httpx.Request, sink: IO[bytes] | None) -> httpx.Response:
    # A connection for each request. httpx's pool scans all its connections on every event, which crawls
    # with thousands of long polls, and it would tie the client to one event loop and one process.
    async with httpx.AsyncHTTPTransport(verify=_tls(), socket_options=SOCKET_OPTIONS) as transport:
        response = await transport.handle_async_request(request)
        await (_pour(response, sink) if sink and response.is_success else response.aread())
        return response
