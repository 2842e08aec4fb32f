"""Lets one trial sample through its trainer's own inference client, which only this process can call.

The bridge answers vLLM's completions route, at a port and a secret path that last as long as the trial.
"""

import base64
import contextlib
import dataclasses
import functools
import io
import math
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import httpx
import numpy as np
from aiohttp import ClientResponseError, web
from numpy.typing import NDArray

from ._adapter import Settings
from ._gateway import log
from ._requests import merged
from ._results import Json
from ._samples import Sample, joined, placeholder, run_sample
from ._settings import read_address

MAX_BODY_BYTES = 64 * 2**20
NOT_SAMPLING = (
    "model",
    "request_id",
    "prompt",
    "logprobs",
    "return_token_ids",
    "routed_experts_prompt_start",
)


@dataclasses.dataclass(frozen=True)
class Generation:
    ids: Sequence[int]
    logprobs: Sequence[float | None] | None
    stop_reason: str | None
    """In the engine's or verl's words."""
    routed_experts: NDArray[np.integer[Any]] | None = None
    """From the start of the prompt."""
    weight_version: int | None = None


Generate = Callable[[str, list[int], dict[str, Any]], Awaitable[Generation]]
"""Takes the trial's id, the prompt's ids, and sampling settings in vLLM's names. Calls may overlap."""


async def run_bridged(
    settings: Settings,
    request: Json,
    generate: Generate,
    *,
    pad_id: int,
    id: str | None = None,
    several: bool = False,
) -> Sample:
    """When the request asks for routed experts, every sample has them, placeholders included."""
    host = settings.bridge_host or _address_towards(read_address(settings.url, None)[0])
    async with bridge(generate, host) as url:
        request = merged(request, {"policy": {"api": "vllm", "base_url": url}})
        sample = await run_sample(settings.client, request, pad_id=pad_id, id=id, several=several)
    return with_routing(sample, request["policy"].get("routed_experts"), pad_id)


def with_routing(sample: Sample, shape: Json | None, pad_id: int) -> Sample:
    if shape is None:
        return sample
    if routed := [row for row in sample.rows if row.routed_experts is not None]:
        return joined(routed)
    # No token may be replayed on a route that it never took. A router also needs its experts to be distinct.
    row = np.tile(np.arange(shape["top_k"], dtype=np.uint8), (1, shape["layers"], 1))
    return dataclasses.replace(placeholder(sample.result, pad_id), reward=sample.reward, routed_experts=row)


def check_routing(settings: Settings, replayed: bool, option: str) -> None:
    """`option` names the trainer's switch for router replay, and `replayed` is its value."""
    asked = settings.request.get("policy", {}).get("routed_experts") is not None
    if replayed and not asked:
        raise ValueError(
            f"{option} needs trialflow.request.policy.routed_experts: "
            "{layers: num_hidden_layers, top_k: num_experts_per_tok}, from the model's config."
        )
    if asked and not replayed:
        raise ValueError(f"trialflow.request.policy.routed_experts needs {option}.")


@contextlib.asynccontextmanager
async def bridge(generate: Generate, host: str) -> AsyncIterator[str]:
    """Yields the policy's base URL. A call whose trial hangs up is cancelled."""
    secret = secrets.token_hex(16)
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_post(f"/{secret}/v1/completions", functools.partial(_complete, generate))
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, _listen(host)).start()
        yield str(httpx.URL(scheme="http", host=host, port=runner.addresses[0][1], path=f"/{secret}"))
    finally:
        await runner.cleanup()


def _listen(host: str) -> socket.socket:
    try:
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(
            f"Cannot listen on {host} ({error}). trialflow.bridge_host must be an address of this machine."
        ) from error


@functools.cache
def _address_towards(gateway_url: str) -> str:
    """This machine's address as the gateway sees it, which is the best guess at how its workers do."""
    url = httpx.URL(gateway_url)
    try:
        family, *_, address = socket.getaddrinfo(url.host, url.port or 80, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            # It only picks a route: nothing is sent.
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ValueError(f"There is no route to {gateway_url} ({error}). Correct trialflow.url.") from error


async def _complete(generate: Generate, request: web.Request) -> web.Response:
    asked = await request.json()
    sampling = {key: value for key, value in asked.items() if key not in NOT_SAMPLING}
    try:
        generation = await generate(request.headers["x-session-id"], asked["prompt"], sampling)
        return web.json_response({"choices": [_choice(generation, asked)]})
    except Exception as error:
        # Ray wraps an error in its traceback, whose lines of source could be mistaken for a context overflow.
        cause = getattr(error, "cause", None) or error
        status = 400 if isinstance(cause, ValueError | TypeError) else 500
        message = f"{type(cause).__name__}: {cause}"
        if isinstance(cause, ClientResponseError):
            status, message = max(cause.status, 400), cause.message
        log.warning("The trainer's inference client failed: %s", message)
        return web.json_response({"error": {"message": message}}, status=status)


def _choice(generation: Generation, asked: Json) -> dict[str, Any]:
    logprobs = [each if each is None or math.isfinite(each) else None for each in generation.logprobs or ()]
    choice = {
        "token_ids": list(generation.ids),
        "logprobs": {"token_logprobs": logprobs},
        "finish_reason": _finish_reason(generation, asked),
    }
    if generation.weight_version is not None:
        choice["weight_versions"] = [{"version": generation.weight_version, "start": 0}]
    if generation.routed_experts is not None and "routed_experts_prompt_start" in asked:
        file = io.BytesIO()
        np.save(file, np.ascontiguousarray(generation.routed_experts[asked["routed_experts_prompt_start"] :]))
        choice["routed_experts"] = base64.b64encode(file.getbuffer()).decode()
    return choice


def _finish_reason(generation: Generation, asked: Json) -> str:
    ids, reason = generation.ids, generation.stop_reason
    if reason == "aborted":
        return "abort"
    if reason not in ("completed", None):
        return str(reason)
    # verl has one word for a reply that ended and one that was cut off.
    ended = len(ids) == 0 or ids[-1] in asked["stop_token_ids"]
    return "stop" if ended or (asked.get("stop") and len(ids) < asked["max_tokens"]) else "length"
