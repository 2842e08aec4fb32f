"""Finding turns in miles's samples, in the cases that tests/trainers cannot bring about at will."""

from types import SimpleNamespace

import pytest

from trialflow.miles._turns import Unplaced, editing_turns, spans_of, turns_in


def program(*replies):
    """Each is (start, end, the turn that it goes on from), and may have more fields of its request."""
    entries = []
    for turn, (start, end, after, *more) in enumerate(replies):
        usage = {"prompt_tokens": start, "completion_tokens": end - start}
        entries += [
            {"type": "request", "turn": turn, "data": dict(*more, id=f"r{turn}", after=after)},
            {"type": "reply", "turn": turn, "data": {"to": f"r{turn}", "usage": usage, "message": {}}},
        ]
    return turns_in({"entries": entries})


def sample(*runs, prompt=10, status="completed"):
    length = runs[-1][1]
    return SimpleNamespace(
        tokens=[0] * length,
        response_length=length - prompt,
        loss_mask=[int(any(start <= at < end for start, end in runs)) for at in range(prompt, length)],
        status=status,
        Status=SimpleNamespace(ABORTED="aborted"),
    )


LINE = program((10, 15, None), (20, 28, 0))


def test_a_stop_token_may_be_trimmed_but_no_more():
    assert spans_of({0}, LINE, [sample((10, 14), (20, 28))], None) == [[(0, 4)]]
    with pytest.raises(Unplaced, match="not where"):
        spans_of({0}, LINE, [sample((10, 13), (20, 28))], None)


def test_a_short_last_reply_is_its_turn_only_if_the_limit_cut_it():
    cut = sample((10, 15), (20, 23))
    assert spans_of({0, 1}, LINE, [cut], 23) == [[(0, 5), (10, 13)]]
    assert spans_of({0, 1}, LINE, [cut], 100) == [[(0, 5)]]


def test_a_reply_that_nothing_acted_on_is_no_turn():
    assert spans_of({1}, LINE, [sample((10, 15), (20, 28), (30, 33))], None) == [[(10, 18)]]
    fragment = sample((10, 15), status="aborted")
    assert spans_of({0}, LINE, [fragment, sample((10, 15), (20, 28))], None) == [[], [(0, 5)]]


def test_a_shared_turn_is_found_in_the_sample_that_trains_it():
    forked = program((10, 15, None), (20, 28, 0), (22, 25, 0))
    samples = [sample((22, 25)), sample((10, 15), (20, 28))]
    assert spans_of({0, 2}, forked, samples, None) == [[(12, 15)], [(0, 5)]]


def test_like_conversations_matter_only_if_the_block_is_in_one():
    turns = program((10, 15, None), (10, 15, None), (10, 15, None), (20, 28, 2))
    samples = [sample((10, 15), (20, 28)), sample((10, 15)), sample((10, 15))]
    assert spans_of({3}, turns, samples, None) == [[(10, 18)], [], []]
    with pytest.raises(Unplaced, match="several of the trial's conversations"):
        spans_of({0}, turns, samples, None)


def test_a_turn_of_another_session_is_not_mistaken_for_its_like():
    turns = program((10, 15, None), (10, 15, None, {"aside": True}))
    assert spans_of({1}, turns, [sample((10, 15))], None) == [[]]


def test_a_lost_reply_of_the_same_length_cannot_be_told_apart():
    with pytest.raises(Unplaced, match="several samples"):
        spans_of({1}, LINE, [sample((10, 15), (20, 28)), sample((20, 28))], None)


def test_a_block_leaves_out_summaries_and_refuses_what_may_be_a_title():
    turns = program((10, 15, None), (9, 12, None, {"purpose": "summary"}), (20, 28, 0), (5, 8, None))
    assert editing_turns(turns, 0, 2) == {0, 2}
    with pytest.raises(Unplaced, match="turn 3"):
        editing_turns(turns, 2, 3)


def test_a_reply_without_usage_has_no_place():
    with pytest.raises(Unplaced, match="turn 0 came without its usage"):
        turns_in({"entries": [{"type": "reply", "turn": 0, "data": {"usage": None}}]})
