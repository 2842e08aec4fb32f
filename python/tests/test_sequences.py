"""A program's sequences, in the client and as a trainer's rows."""

import asyncio
import dataclasses

import numpy as np
import pytest
from player import (
    DELEGATED,
    DELEGATED_ROWS,
    HELPED,
    PROGRAM,
    ROUTING,
    TITLE,
    expected_program_credit,
    routing,
)
from support import TOKEN

from trialflow import Client, NotFoundError, Tokens
from trialflow._adapter import read_settings
from trialflow._bridge import Generation, run_bridged, with_routing
from trialflow._credit import credit_terms
from trialflow._samples import joined, to_sample

STRENGTH = 0.2
NEW_KEYS = ("kind", "turns", "other_sequences")


def trained(row):
    return [id for id, mask in zip(row.response_ids, row.response_mask, strict=True) if mask]


@pytest.fixture
def sample(deployment, player, monkeypatch):
    """Its subagents are answered only once both have reached the bridge."""
    monkeypatch.setenv("TRIALFLOW_TOKEN", TOKEN)

    async def generate(trial, prompt, sampling):
        ids, _ = await asyncio.to_thread(player.reply, trial, prompt, sampling["max_tokens"])
        return Generation(ids, [-0.5] * len(ids), "completed", routing(len(prompt) + len(ids) - 1))

    request = {
        "task": player.task("delegates"),
        "agent": PROGRAM,
        "policy": {"model": "tiny", "routed_experts": ROUTING},
        "credit": {"utility": "reward", "lambda": STRENGTH},
    }
    settings = read_settings({"url": deployment.url})
    return asyncio.run(run_bridged(settings, request, generate, pad_id=0, several=True))


def test_the_clients_give_every_sequence_with_its_routing(sample, client, async_client):
    id, program = sample.result.id, sample.result.program
    sequences = client.sequences(id)

    assert [(each.kind, trained(each)) for each in sequences] == [
        ("title", TITLE),
        ("main", DELEGATED),
        ("subagent", HELPED),
        ("subagent", HELPED),
    ]
    for each in sequences:
        rows = len(each.prompt_ids) + len(each.response_ids) - 1
        np.testing.assert_array_equal(each.routed_experts, routing(rows))
    main = client.tokens(id)
    assert (main.kind, main.turns, main.other_sequences) == ("main", (1, 4, 5), 3)
    assert [each.raw for each in asyncio.run(async_client.sequences(id))] == [each.raw for each in sequences]
    assert (program.sequences, program.returncode, program.release) == (4, 0, None)
    assert program.main_share == pytest.approx(len(DELEGATED) / sum(map(len, DELEGATED_ROWS)))


def test_rows_train_each_token_once_and_share_one_trials_credit(sample, client):
    assert ([trained(row) for row in sample.rows], sample.untrained_share) == (DELEGATED_ROWS, 0)
    sequences = client.sequences(sample.result.id)
    alone = to_sample(sample.result, sequences, pad_id=0)
    assert [trained(row) for row in alone.rows] == [DELEGATED]
    assert alone.untrained_share == pytest.approx(1 - sample.result.program.main_share)

    for mode in ("localized", "broadcast"):
        for rows in (alone.rows, sample.rows):
            terms = credit_terms([row.credit for row in rows], [row.response_mask for row in rows], mode)
            total = sum(len(trained(row)) for row in rows)
            for row, term in zip(rows, terms, strict=True):
                expected = expected_program_credit(trained(row), total, mode, STRENGTH)
                np.testing.assert_allclose(term[np.array(row.response_mask) > 0], expected)
        # With every row, it is the gateway's own term.
        np.testing.assert_allclose(terms[-1], getattr(sequences[1].credit, mode))

    unrouted = joined([*sample.others, dataclasses.replace(sample, routed_experts=None)])
    rest = with_routing(unrouted, ROUTING, 0)
    assert ([trained(row) for row in rest.rows], rest.reward) == (DELEGATED_ROWS[:-1], 1)
    assert rest.untrained_share == pytest.approx(sample.result.program.main_share)


def test_an_older_gateways_tokens_are_the_one_sequence(client, engine, proxy):
    def older(_method, forward):
        if proxy.seen[-1][1].endswith("/sequences"):
            return 404, {"error": {"message": "There is no such route."}}
        status, body = forward()
        return status, {key: value for key, value in body.items() if key not in NEW_KEYS}

    engine.scripts = ["solves"]
    result = client.run(engine.request(task="hello"))
    proxy.fault = older
    [only] = Client(proxy.url, token=TOKEN).sequences(result.id)

    assert (only.kind, only.turns, only.other_sequences, result.program) == ("main", (0, 1, 2), 0, None)
    released = {name: value for name, value in vars(only).items() if name not in NEW_KEYS}
    assert Tokens(**released).kind == "main"


def test_a_trial_without_tokens_has_no_sequences(client):
    result = client.run({"task": "hello", "agent": {"name": "nop"}})

    with pytest.raises(NotFoundError, match="no tokens"):
        client.sequences(result.id)
