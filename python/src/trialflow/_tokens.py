"""One sequence of a trial's exact tokens, as arrays."""

import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._results import Json


@dataclass(frozen=True, eq=False)
class CreditArrays:
    """Terms for the advantage, one for each response token. Over a whole trial, both have the same sum."""

    localized: NDArray[np.float64]
    """On the sampled tokens of the judged block's turns."""
    broadcast: NDArray[np.float64]
    """On every sampled token: the control arm."""
    scale: float
    """Below 1 when the cap binds."""


@dataclass(frozen=True)
class WeightSpan:
    start: int
    end: int
    version: str | None


@dataclass(frozen=True, eq=False)
class Tokens:
    raw: Json = field(repr=False)
    """The JSON object as it came."""
    prompt_ids: NDArray[np.int64]
    response_ids: NDArray[np.int64]
    """Replies and the observations between them. It ends on a sampled token."""
    response_mask: NDArray[np.int64]
    """1 for a sampled token that has a logprob."""
    response_logprobs: NDArray[np.float64]
    """0 where the mask is."""
    turn_spans: NDArray[np.int64]
    """A row of [start, end) in the response for each turn."""
    weight_spans: tuple[WeightSpan, ...]
    """The sampled tokens, by the weights that sampled them."""
    routed_experts: NDArray[np.integer[Any]] | None
    """[position, layer, k], for every token but the last, the prompt included. None unless asked for."""
    credit: CreditArrays | None
    """A trial's sequences share one trial's credit."""
    # Last and with defaults, so that code which builds tokens without them keeps working.
    kind: str = "main"
    """main, subagent, summary, title, branch, restart or other. A newer gateway may have more."""
    turns: tuple[int, ...] = ()
    """The trial's turn for each row of `turn_spans`."""
    other_sequences: int = 0
    """How many more the trial has."""


def tokens(data: Json, routed_experts: bytes | None) -> Tokens:
    def integers(name: str) -> NDArray[np.int64]:
        return np.array(data[name], dtype=np.int64)

    credit = data.get("credit")
    return Tokens(
        raw=data,
        prompt_ids=integers("prompt_ids"),
        response_ids=integers("response_ids"),
        response_mask=integers("response_mask"),
        response_logprobs=np.array(data["response_logprobs"], dtype=np.float64),
        turn_spans=integers("turn_spans").reshape(-1, 2),
        weight_spans=tuple(WeightSpan(s["start"], s["end"], s["version"]) for s in data["weight_spans"]),
        routed_experts=None if routed_experts is None else np.load(io.BytesIO(routed_experts)),
        credit=None if credit is None else _credit(credit),
        kind=data.get("kind", "main"),
        turns=tuple(data.get("turns", range(len(data["turn_spans"])))),
        other_sequences=data.get("other_sequences", 0),
    )


def _credit(data: Json) -> CreditArrays:
    localized, broadcast = np.array([data["localized"], data["broadcast"]], dtype=np.float64)
    return CreditArrays(localized, broadcast, data["scale"])
