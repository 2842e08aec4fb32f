"""Finds a trial's turns in miles's samples.

The session server keeps the tokens, but a reply's `usage` says where in its sequence it starts and ends.
In a sample, each run of ones in the loss mask is one reply. The two must agree before anything is credited.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._credit import nonzero_spans
from .._results import Json

Span = tuple[int, int]
MAX_TRIMMED = 1
"""miles drops a reply's stop token where the next message opens with another, as with GLM."""


class Unplaced(Exception):
    """The turns cannot be found for certain."""


@dataclass(frozen=True)
class Turn:
    number: int
    start: int
    """In its sequence, the prompt included."""
    end: int
    parent: int | None
    is_recorded: bool
    """False if it was asked of another session than the trial's."""
    is_summary: bool
    calls_tools: bool


def turns_in(trajectory: Json) -> dict[int, Turn]:
    entries = trajectory["entries"]
    requests = {entry["data"]["id"]: entry["data"] for entry in entries if entry["type"] == "request"}
    turns: dict[int, Turn] = {}
    previous = None
    for number, reply in ((entry["turn"], entry["data"]) for entry in entries if entry["type"] == "reply"):
        if not (usage := reply["usage"]):
            raise Unplaced(f"the reply of turn {number} came without its usage")
        # Only a program makes requests. A built-in agent has one conversation.
        request = requests.get(reply.get("to"), {"after": previous})
        turns[number] = Turn(
            number,
            start=usage["prompt_tokens"],
            end=usage["prompt_tokens"] + usage["completion_tokens"],
            parent=request["after"],
            is_recorded=not request.get("aside"),
            is_summary=request.get("purpose") == "summary",
            calls_tools=bool(reply["message"].get("tool_calls")),
        )
        previous = number
    return turns


def editing_turns(turns: dict[int, Turn], first: int, last: int) -> set[int]:
    """A block's turns, less the summaries that only happen to fall between them."""
    block = [turn for turn in turns.values() if first <= turn.number <= last and not turn.is_summary]
    parents = {turn.parent for turn in turns.values()}
    for turn in block:
        if len(turns) > 1 and turn.parent is None and turn.number not in parents and not turn.calls_tools:
            raise Unplaced(f"turn {turn.number} is a lone reply, which may be a title and not an edit")
    return {turn.number for turn in block}


def spans_of(
    wanted: set[int], turns: dict[int, Turn], samples: Sequence[Any], max_seq_len: int | None
) -> list[list[Span]]:
    """For each of a trial's samples, [start, end) in its response of the wanted turns that it trains."""
    spans: list[list[Span]] = []
    found: list[int] = []
    for sample in samples:
        runs = _runs(sample)
        # It does not matter which of two like subagents a sample is, unless one of them is wanted.
        readings = {
            tuple((number, run) for number, run in zip(chain, runs, strict=False) if number in wanted)
            for chain in _chains(sample, runs, turns, max_seq_len)
        }
        if not readings:
            raise Unplaced("a sample's replies are not where the engine's usage puts them")
        if len(readings) > 1:
            raise Unplaced("a sample fits several of the trial's conversations")
        [reading] = readings
        prompt = len(sample.tokens) - sample.response_length
        spans.append([(start - prompt, end - prompt) for _, (start, end) in reading])
        found += [number for number, _ in reading]
    if len(set(found)) < len(found):
        raise Unplaced("several samples fit one turn")
    return spans


def _runs(sample: Any) -> list[Span]:
    prompt = len(sample.tokens) - sample.response_length
    return [(prompt + start, prompt + end) for start, end in nonzero_spans(sample.loss_mask)]


def _chains(
    sample: Any, runs: list[Span], turns: dict[int, Turn], max_seq_len: int | None
) -> list[list[int]]:
    """Each series of turns, one going on from the other, that the runs may be. It can lack the last run."""
    parents = {turn.parent for turn in turns.values()}

    def fits(turn: Turn, run: Span) -> bool:
        start, end = run
        may_lack = turn.end if end == max_seq_len else MAX_TRIMMED if turn.number in parents else 0
        return turn.is_recorded and turn.start == start and 0 <= turn.end - end <= may_lack

    def chains(runs: list[Span]) -> list[list[int]]:
        found: list[list[int]] = [[]]
        for run in runs:
            fitting = [turn for turn in turns.values() if fits(turn, run)]
            found = [
                [*chain, turn.number]
                for chain in found
                for turn in fitting
                if not chain or turn.parent == chain[-1]
            ]
        return found

    # The last reply may be one that nothing acted on: it was interrupted, lost, or too late.
    is_interrupted = sample.status == sample.Status.ABORTED
    return ([] if is_interrupted else chains(runs)) or chains(runs[:-1])
