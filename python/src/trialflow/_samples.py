"""From a trial to rows of a trainer's batch. A scored trial trains; any other is masked, with no reward."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._async_client import AsyncClient
from ._credit import EditCredit, edit_credit
from ._errors import NotFoundError, UnavailableError
from ._gateway import log
from ._results import FinalStatus, Json, TrialResult
from ._tasks import in_order
from ._tokens import Tokens

TOKEN_APIS = ("sglang", "vllm", "llamacpp")
UNTRAINED_METRIC = "trialflow/untrained_token_share"


@dataclass(frozen=True, eq=False)
class Sample:
    """No list is empty, since trainers refuse that: a row with nothing to train has one masked token."""

    result: TrialResult | None
    """None when no result came within the backstop."""
    reward: float | None
    """None keeps the row out of its group's baseline. Never train on it as 0."""
    prompt_ids: list[int] = field(repr=False)
    response_ids: list[int] = field(repr=False)
    response_mask: list[int] = field(repr=False)
    response_logprobs: list[float] = field(repr=False)
    routed_experts: NDArray[np.integer[Any]] | None = field(default=None, repr=False)
    """[position, layer, k] from the prompt's start, for all tokens but the last. A placeholder has none."""
    credit: EditCredit | None = None
    others: tuple["Sample", ...] = field(default=(), repr=False)
    """The trial's further sequences, for a trainer that takes several."""

    @property
    def rows(self) -> tuple["Sample", ...]:
        """The main one is last, where trainers look for a trial's reward."""
        return (*self.others, self)

    @property
    def untrained_share(self) -> float:
        return untrained_share(
            self.result.usage.completion_tokens if self.result and self.result.usage else None,
            sum(sum(row.response_mask) for row in self.rows),
        )

    @property
    def status(self) -> FinalStatus:
        """A trial whose result the trainer could not collect counts as aborted."""
        return self.result.status if self.result else "aborted"


def placeholder(result: TrialResult | None, pad_id: int) -> Sample:
    """A scored trial without tokens keeps its reward, and so its place in the baseline."""
    return Sample(result, result.reward if result else None, [pad_id], [pad_id], [0], [0.0])


def joined(rows: Sequence[Sample]) -> Sample:
    """One trial's rows, of which there is at least one, as the last with the rest in its `others`."""
    *others, last = (replace(row, others=()) for row in rows)
    return replace(last, others=tuple(others))


def untrained_share(sampled: int | None, trained: int) -> float:
    """Of the tokens that a trial sampled, those that the trainer is not given to train on."""
    return max(1 - trained / sampled, 0.0) if sampled else 0.0


def why_unscored(result: TrialResult | None) -> str:
    if result is None:
        return "no result within the backstop"
    return f"{result.error.kind}: {result.error.message}" if result.error else result.status


def to_sample(
    result: TrialResult,
    sequences: Sequence[Tokens],
    *,
    pad_id: int,
    response_length: int | None = None,
    several: bool = False,
) -> Sample:
    """Only the main sequence, unless the trainer takes `several`. One with nothing to train gets no row."""
    wanted = [each for each in sequences if several or each.kind == "main"]
    wanted.sort(key=lambda each: each.kind == "main")
    rows = [_row(result, each, edit_credit(each, sequences), response_length) for each in wanted]
    rows = [row for row in rows if any(row.response_mask)]
    return joined(rows) if rows and result.status == "scored" else placeholder(result, pad_id)


def _row(result: TrialResult, tokens: Tokens, credit: EditCredit | None, length: int | None) -> Sample:
    """The response is cut to `length`, and then back to its last sampled token."""
    limit = len(tokens.response_ids) if length is None else length
    end = max((min(int(stop), limit) for start, stop in tokens.turn_spans if start < limit), default=0)
    routing = tokens.routed_experts
    return Sample(
        result=result,
        reward=result.reward,
        prompt_ids=tokens.prompt_ids.tolist(),
        response_ids=tokens.response_ids[:end].tolist(),
        response_mask=tokens.response_mask[:end].tolist(),
        response_logprobs=tokens.response_logprobs[:end].tolist(),
        routed_experts=None if routing is None else routing[: len(tokens.prompt_ids) + end - 1],
        credit=credit,
    )


async def run_sample(
    client: AsyncClient,
    request: Json,
    *,
    pad_id: int,
    response_length: int | None = None,
    id: str | None = None,
    several: bool = False,
) -> Sample:
    """Runs a trial. It raises only where trying again cannot help: a bad request, token, task or address."""
    policy = request.get("policy")
    api = policy.get("api") if isinstance(policy, Mapping) else None
    if api not in TOKEN_APIS:
        raise ValueError(f"Training needs exact tokens, so policy.api must be one of {TOKEN_APIS}: {api!r}.")
    try:
        result = await client.run(request, id=id)
        sequences = await _sequences_of(client, result.id) if result.status == "scored" else []
    except TimeoutError as error:
        log.warning('A trial of "%s" is masked: %s', request.get("task"), error)
        return placeholder(None, pad_id)
    if result.status != "scored":
        log.warning('The trial "%s" of "%s" is masked (%s)', result.id, result.task, why_unscored(result))
    return to_sample(result, sequences, pad_id=pad_id, response_length=response_length, several=several)


async def run_samples(
    client: AsyncClient, requests: Iterable[Json], *, pad_id: int, response_length: int | None = None
) -> list[Sample]:
    """Runs all at once, and answers in their order. An error or a cancellation cancels the rest."""
    jobs = (run_sample(client, each, pad_id=pad_id, response_length=response_length) for each in requests)
    return await in_order(jobs)


def sample_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    """Shares of the batch, under the same names in every trainer's log."""
    counts = Counter[str](sample.status for sample in samples)
    counts["timed_out"] = sum(bool(s.result and s.result.stop_reason == "agent_timeout") for s in samples)
    counts["broke"] = sum(s.result is not None and _broke_something(s.result) for s in samples)
    counts["credited"] = sum(any(row.credit for row in sample.rows) for sample in samples)
    names = ("scored", "failed", "aborted", "timed_out", "broke", "credited")
    return {f"trialflow/{name}": counts[name] / max(len(samples), 1) for name in names}


def untrained_metric(shares: Sequence[float]) -> dict[str, float]:
    """The mean over a batch's scored trials."""
    return {UNTRAINED_METRIC: sum(shares) / max(len(shares), 1)}


def _broke_something(result: TrialResult) -> bool:
    broke = result.verifier_broken or result.verifier_timed_out or result.stop_reason == "sandbox_broken"
    return broke and result.status == "scored"


async def _sequences_of(client: AsyncClient, id: str) -> list[Tokens]:
    try:
        try:
            return await client.sequences(id)
        except UnavailableError:
            # A finished trial is worth as long a wait as a running one.
            await client.wait(id)
            return await client.sequences(id)
    except NotFoundError as error:
        log.warning("A scored trial has nothing to train: %s", error)
        return []
