"""Edit credit in miles's advantages.

miles has one per-token term that goes from a rollout to the advantages: on-policy distillation's
`opd_reverse_kl`. Both back ends slice it for context parallelism, and subtract it before they whiten.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._async_client import AsyncClient
from .._credit import CreditMode, EditCredit, credit_terms
from .._errors import TrialflowError
from .._gateway import log
from .._results import Json
from ._settings import settings_of, trains_on_credit
from ._turns import Unplaced, editing_turns, spans_of, turns_in

CREDIT = "trialflow_credit"
"""A sample's `EditCredit` in its metadata. None unless the trial's block has a delta other than 0."""


async def place_credit(args: Any, samples: Sequence[Any], trial: Json) -> None:
    """Notes where the judged block is in each of a scored trial's samples."""
    credits: Sequence[EditCredit | None] = [None] * len(samples)
    credit = trial["credit"] or {}
    block: Json = next((b for b in credit.get("blocks", ()) if b["idx"] == credit.get("selected")), {})
    if credit.get("status") == "ok" and block.get("delta"):
        try:
            credits = await _credits(settings_of(args).client, trial["id"], block, samples, args.max_seq_len)
        except (Unplaced, TrialflowError) as error:
            log.warning('The trial "%s" trains without its credit: %s', trial["id"], error)
            credits = [EditCredit(spans=[], rate=0, limit=0) for _ in samples]
    for sample, own in zip(samples, credits, strict=True):
        sample.metadata[CREDIT] = own


async def _credits(
    client: AsyncClient, id: str, block: Json, samples: Sequence[Any], max_seq_len: int | None
) -> list[EditCredit] | list[None]:
    size = (await client.request(id))["request"]["credit"]
    if size["lambda"] == 0:
        return [None] * len(samples)
    turns = turns_in(await client.trajectory(id))
    wanted = editing_turns(turns, block["start_step"], block["end_step"])
    spans = spans_of(wanted, turns, samples, max_seq_len)
    if not any(spans):
        raise Unplaced("no sample has a token of its block")
    # Over all that were sampled, so that a token which miles has dropped takes its share with it.
    rate = size["lambda"] * block["delta"] / sum(turns[each].end - turns[each].start for each in wanted)
    return [EditCredit(spans=[list(span) for span in own], rate=rate, limit=size["cap"]) for own in spans]


def add_credit(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """The reward post-process function: the last hook before training, so the loss masks are final.

    It gives each sample its credit, and returns the raw and normalised rewards as miles would.
    """
    from miles.ray.rollout.train_data_conversion import _post_process_rewards

    if not trains_on_credit(args):
        raise ValueError('add_credit needs the setting trialflow.credit_mode: "localized" or "broadcast".')
    for trial, terms in _terms(samples, settings_of(args).credit_mode):
        for sample, term in zip(trial, terms, strict=True):
            sample.opd_reverse_kl = (term / -args.opd_kl_coef).tolist()
    rewards: tuple[list[float], list[float]] = _post_process_rewards(args, samples, None)
    return rewards


def credit_metrics(args: Any, samples: Sequence[Any]) -> dict[str, float]:
    """The shares of a batch's trials that train on credit, and whose credit reaches no token."""
    if not trains_on_credit(args) or not samples:
        return {}
    credited, lost = [], []
    for trial, terms in _terms(samples, settings_of(args).credit_mode):
        credited.append(any(term.any() for term in terms))
        lost.append(not credited[-1] and any(sample.metadata.get(CREDIT) for sample in trial))
    return {"trialflow/credited": float(np.mean(credited)), "trialflow/credit_lost": float(np.mean(lost))}


def _terms(samples: Sequence[Any], mode: CreditMode) -> Iterator[tuple[list[Any], list[NDArray[np.float64]]]]:
    trials = defaultdict(list)
    for sample in samples:
        trials[sample.index].append(sample)
    for trial in trials.values():
        credits = [sample.metadata.get(CREDIT) for sample in trial]
        yield trial, credit_terms(credits, [_final_mask(sample) for sample in trial], mode)


def _final_mask(sample: Any) -> list[int]:
    if sample.remove_sample or sample.loss_mask is None:
        return [int(not sample.remove_sample)] * int(sample.response_length)
    return list(sample.loss_mask)
