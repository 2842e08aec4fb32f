"""Medians over seeds, with 95% intervals from resampling the seeds."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from learn import Outcome
from policy import Floats

TURNS_PER_VERIFICATION = 4
"""As for a verifier of 8 s and turns of 2 s."""
RESAMPLES = 10_000
COSTS: dict[str, Callable[[Outcome], int]] = {
    "Trials": lambda outcome: outcome.trials,
    "Cost": lambda outcome: outcome.turns + TURNS_PER_VERIFICATION * outcome.verifications,
}


def _medians(outcomes: Sequence[Outcome], cost: Callable[[Outcome], int]) -> Floats:
    """The sample's, then those of resamples that all arms share. A run that fell short is endless."""
    values = np.array([cost(each) if each.reached else np.inf for each in outcomes])
    picks = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    medians: Floats = np.median(np.vstack([values, values[picks]]), axis=1)
    return medians


def _interval(values: Floats, digits: int) -> str:
    low, high = np.quantile(values[1:], [0.025, 0.975], method="nearest")
    middle, low, high = (
        f"{each:,.{digits}f}" if np.isfinite(each) else "never" for each in (values[0], low, high)
    )
    return f"{middle} ({low} to {high})"


def _ratio(medians: Floats, baseline: Floats) -> str:
    if np.isinf(baseline[0]):
        return "none"
    with np.errstate(invalid="ignore"):
        ratios = medians / baseline
    # A baseline that often never gets there leaves no interval.
    return f"{ratios[0]:.2f}" if np.isinf(baseline).mean() > 0.025 else _interval(ratios, 2)


def table(rows: Mapping[str, Sequence[Outcome]], baseline: Sequence[Outcome]) -> str:
    lines = ["| | Reached | Trials | Against GRPO | Cost | Against GRPO |", "|---" * 6 + "|"]
    for name, outcomes in rows.items():
        cells = [name, f"{sum(each.reached for each in outcomes)} of {len(outcomes)}"]
        for cost in COSTS.values():
            medians = _medians(outcomes, cost)
            cells += [_interval(medians, 0), _ratio(medians, _medians(baseline, cost))]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
