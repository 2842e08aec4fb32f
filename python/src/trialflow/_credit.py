"""Edit credit as a term of the advantage. Every adapter works it out on its trainer's final mask."""

from collections.abc import Sequence
from typing import Literal, TypedDict, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._tokens import Tokens

CreditMode = Literal["localized", "broadcast"]


class EditCredit(TypedDict):
    """One sequence's credit. It is plain JSON, so it can travel beside a trainer's batch."""

    spans: list[list[int]]
    """[start, end) of the block's sampled tokens in the response."""
    rate: float
    """λ·D/m: what each trained token of the trial adds to each token of the block."""
    limit: float
    """The size of the term on the whole trial, which the cap has already bounded."""


def credit_mode(value: object) -> CreditMode:
    """Checks a setting."""
    modes: tuple[CreditMode, ...] = get_args(CreditMode)
    for mode in modes:
        if value == mode:
            return mode
    raise ValueError(f'The credit mode must be "localized" or "broadcast", not {value!r}.')


def nonzero_spans(values: ArrayLike) -> list[tuple[int, int]]:
    """[start, end) of each run of values other than 0."""
    edges = np.flatnonzero(np.diff(np.asarray(values) != 0, prepend=False, append=False))
    return [(int(start), int(end)) for start, end in edges.reshape(-1, 2)]


def edit_credit(tokens: Tokens, trial: Sequence[Tokens] = ()) -> EditCredit | None:
    """None when credit was not asked for, is unavailable, or is 0. `trial` is all sequences, if several."""
    if tokens.credit is None or not tokens.credit.localized.any():
        return None
    inside = tokens.credit.localized != 0
    value = float(tokens.credit.localized[inside][0])
    return {
        "spans": [list(span) for span in nonzero_spans(inside)],
        "rate": value / tokens.credit.scale / sum(int(s.response_mask.sum()) for s in trial or [tokens]),
        "limit": abs(value),
    }


def credit_term(
    credit: EditCredit | None, mask: ArrayLike, mode: CreditMode, *, start: int = 0
) -> NDArray[np.float64]:
    """What to add to the advantages of a trial's only row. It is 0 wherever `mask` is.

    Args:
        mask: The row's loss mask, after the trainer has cut, padded and masked it.
        start: The column of the response's first token, where padding or the prompt comes before it.

    L is counted on this mask, and both modes have the same sum over it. A block's token that the trainer has
    dropped takes its share with it: what is left of a cut block may be only the reasoning before the edit.
    """
    return credit_terms([credit], [mask], mode, starts=[start])[0]


def credit_terms(
    credits: Sequence[EditCredit | None],
    masks: Sequence[ArrayLike],
    mode: CreditMode,
    *,
    starts: Sequence[int] | None = None,
) -> list[NDArray[np.float64]]:
    """`credit_term` for all rows of one trial. L is counted on all of them, and broadcast covers them all."""
    credit_mode(mode)
    trained = [np.asarray(mask) != 0 for mask in masks]
    if shapes := [row.shape for row in trained if row.ndim != 1]:
        raise ValueError(f"The mask must be one row, not an array of shape {shapes[0]}.")
    total = sum(int(row.sum()) for row in trained)
    terms = [np.zeros(len(row)) for row in trained]
    for credit, row, term, start in zip(credits, trained, terms, starts or [0] * len(terms), strict=True):
        if credit is not None:
            value = np.clip(credit["rate"] * total, -credit["limit"], credit["limit"])
            for first, end in credit["spans"]:
                term[max(start + first, 0) : max(start + end, 0)] = value
            term[~row] = 0
    if mode == "broadcast":
        even = sum(term.sum() for term in terms) / max(total, 1)
        return [np.where(row, even, 0.0) for row in trained]
    return terms
