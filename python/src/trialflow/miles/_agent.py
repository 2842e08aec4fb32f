"""One sample: miles opens a session, a trial talks to it, and the outcome goes into the sample's metadata."""

import asyncio
import contextvars
import copy
import dataclasses
import os
from typing import Any

import httpx

from .._adapter import row_fields
from .._errors import AuthenticationError, InvalidRequestError, NotFoundError, UnavailableError
from .._gateway import log
from .._requests import merged, sample_request
from .._results import Json, TrialResult
from .._rows import row_inputs
from .._tasks import discard
from ._advantages import place_credit
from ._sequences import trainable
from ._settings import check_arguments, settings_of, trains_on_credit

REFUSALS = (ValueError, AuthenticationError, InvalidRequestError, NotFoundError, UnavailableError)
"""Drawing another sample cannot help with these."""
NOT_SAMPLING = ("model", "messages", "tools", "stream", "n")
REPORTED = (
    "id",
    "status",
    "stop_reason",
    "error",
    "credit",
    "verifier_broken",
    "evidence",
    "task_sha256",
    "usage",
    "program",
)


@dataclasses.dataclass
class _Call:
    """What `generate` and the agent function tell each other, since miles stands between them."""

    input: Any = None
    metadata: dict[str, Any] | None = None

    @property
    def is_flushed(self) -> bool:
        return self.input is not None and bool(self.input.state.aborted)


_call: contextvars.ContextVar[_Call] = contextvars.ContextVar("call")
_running: dict["asyncio.Task[TrialResult]", _Call] = {}


async def run(
    base_url: str, prompt: Any, request_kwargs: Json | None = None, metadata: Json | None = None, **_: Any
) -> dict[str, Any]:
    """The agent function. Its `reward` is None unless the trial is scored."""
    # A trial has its session's id, so that miles's logs lead to it.
    call, id = _call.get(_Call()), base_url.rpartition("/")[2]
    try:
        result = await _trial(call, id, base_url, request_kwargs or {}, metadata or {}, prompt)
        call.metadata = _metadata_of(result) if result else _unscored(id, "aborted")
    except Exception as error:
        # miles would log it and draw the next sample, without end.
        log.warning('The trial "%s" gave no result: %s', id, error)
        call.metadata = _unscored(id, "failed", refusal=str(error) if isinstance(error, REFUSALS) else None)
    return call.metadata


async def abort(args: Any) -> None:
    """Cancels this process's trials once miles has enough groups. A concurrent evaluation's go on."""
    flushed = [task for task, call in _running.items() if call.input is None or call.is_flushed]
    for task in flushed:
        task.cancel()
    if flushed:
        await asyncio.wait(flushed)


async def generate(input: Any) -> Any:
    """miles's agentic generate function, except that a sample which is lost does not cost its group."""
    from miles.rollout.base_types import GenerateFnOutput
    from miles.rollout.generate_hub import agentic_tool_call

    call, is_v2 = _Call(input), input.args.use_session_server == "v2"
    token = _call.set(call)
    try:
        output = (await agentic_tool_call.generate(input)).samples
        samples = output if is_v2 else [output]
    except (RuntimeError, httpx.HTTPError) as error:
        log.warning("A sample is masked, because its session could not be opened or read: %s", error)
        samples = [copy.deepcopy(input.sample)]
    finally:
        _call.reset(token)

    outcome = call.metadata or _unscored(None, "failed")
    statuses = input.sample.Status
    # Where the session had nothing to give, this is a copy of the input, with any earlier attempt in it.
    trains = outcome["reward"] is not None and samples[0].metadata.get("trialflow") == outcome["trialflow"]
    if trains and trains_on_credit(input.args):
        # Before any sample is left out, since each helps to tell which turns the others are.
        await place_credit(input.args, samples, outcome["trialflow"])
    samples = trainable(input, samples, outcome["trialflow"]) if trains else samples[:1]
    for sample in samples:
        if not trains:
            sample.metadata.update(outcome, reward=None)
            sample.reward, sample.rollout_id = None, input.sample.rollout_id
            # The asynchronous buffer drops a whole group for one ABORTED sample.
            sample.status = statuses.ABORTED if call.is_flushed else statuses.FAILED
        elif sample.status == statuses.ABORTED:
            # The agent's time ended before its interrupted reply was sampled again.
            sample.status = statuses.TRUNCATED
    return GenerateFnOutput(samples=samples if is_v2 else samples[0])


def _add_arguments(parser: Any) -> None:
    from miles.rollout.generate_hub import agentic_tool_call

    agentic_tool_call.generate.add_arguments(parser)


generate.add_arguments = _add_arguments  # type: ignore[attr-defined]


async def _trial(
    call: _Call, id: str, base_url: str, sampling: Json, row: Json, prompt: Any
) -> TrialResult | None:
    """None if it was flushed."""
    # The hook can come while miles is still opening the session.
    if call.is_flushed:
        return None
    args = call.input and call.input.args
    settings = settings_of(args)
    request = _request(call, settings.request, base_url, sampling, row)
    if trains_on_credit(args):
        check_arguments(args)
        if call.input.evaluation:
            del request["credit"]
    request = merged(request, row_inputs({"metadata": row, "prompt": prompt}, settings.from_row))
    task = asyncio.create_task(settings.client.run(request, id=id))
    _running[task] = call
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        discard(task)
        await asyncio.wait([task])
        raise
    finally:
        del _running[task]
    return None if task.cancelled() else task.result()


def _request(call: _Call, template: Json, base_url: str, sampling: Json, row: Json) -> dict[str, Any]:
    session = httpx.URL(f"{base_url}/v1")
    if host := os.environ.get("MILES_ROUTER_EXTERNAL_HOST"):
        session = session.copy_with(host=host)
    policy = {
        "api": "chat",
        "base_url": str(session),
        "sampling": {key: value for key, value in sampling.items() if key not in NOT_SAMPLING},
    }
    defaults: dict[str, Any] = {"policy": {"model": os.environ.get("AGENT_MODEL_NAME", "model")}}
    if row.get("agent_name") not in (None, "mini-swe-agent"):
        template = merged(template, {"agent": {"name": row["agent_name"]}})
    if call.input and call.input.evaluation:
        defaults["priority"] = "high"
    return sample_request(
        merged(defaults, template),
        # miles numbers its samples across the whole run, so the number alone varies the choice of block.
        sample=call.input.sample.index if call.input else 0,
        weight_version="",
        policy=policy,
        limits={} if row.get("max_seq_len") is None else {"max_seq_len": int(row["max_seq_len"])},
        **row_fields(row, ("instance_id", "task")),
    )


def _unscored(id: str | None, status: str, refusal: str | None = None) -> dict[str, Any]:
    return {"reward": None, "trialflow": {"id": id, "status": status, "refusal": refusal}}


def _metadata_of(result: TrialResult) -> dict[str, Any]:
    if result.error:
        log.warning('The trial "%s" is masked (%s: %s)', result.id, result.error.kind, result.error.message)
    timings = result.timings
    metrics = {
        "turns": result.turns,
        "tool_calls": result.usage.commands if result.usage and not result.program else None,
        "rewritten_replies": result.program.rewritten_replies if result.program else None,
        "model_query_time_sum": timings.get("model"),
        "env_execution_time_sum": timings.get("commands"),
        "total_tool_time": timings.get("commands"),
        "agent_run_time": timings.get("agent"),
        "eval_time": timings.get("verify"),
        "total_time": timings["total"] - timings.get("queue", 0) if "total" in timings else None,
    }
    return {
        "reward": result.reward,
        "trialflow": {key: result.raw.get(key) for key in REPORTED},
        # miles averages each key over the samples that have it.
        "agent_metrics": {key: value for key, value in metrics.items() if value is not None},
    }
