import asyncio
import base64
import contextlib
import json

import numpy as np
import pytest
from support import SOLVE, SUBMIT, TOKEN, Server, eventually

from trialflow import Client, NotFoundError, PendingTrial, WeightSpan

LAYERS, TOP_K = 3, 2
REPLIES = [list(f"```bash\n{command}\n```".encode()) for command in (SOLVE, SUBMIT)]


class Engine(Server):
    """SGLang's /generate for one trial. Each turn has new weights, and expert ids count up from 0."""

    def __init__(self, experts):
        self.prompts = []
        self._experts = experts
        super().__init__(self._answer)

    def request(self, routed_experts=None, **fields):
        policy = {"api": "sglang", "base_url": self.url, "model": "tiny"}
        policy |= {"routed_experts": routed_experts} if routed_experts else {}
        return {"task": "hello", "agent": {"actions": "text"}, "policy": policy, **fields}

    def routing(self, rows):
        return np.arange(rows * LAYERS * TOP_K, dtype="<i4").reshape(rows, LAYERS, TOP_K) % self._experts

    def _answer(self, _method, _path, _headers, body):
        asked = json.loads(body)
        ids = REPLIES[len(self.prompts)]
        self.prompts.append(asked["input_ids"])
        rows = self.routing(len(asked["input_ids"]) + len(ids) - 1)[
            asked.get("routed_experts_start_len", 0) :
        ]
        meta_info = {
            "finish_reason": {"type": "stop"},
            "output_token_logprobs": [[-0.5, id, None] for id in ids],
            "weight_version": str(len(self.prompts)),
            "routed_experts": base64.b64encode(rows.tobytes()).decode(),
        }
        return 200, {"meta_info": meta_info}


@pytest.fixture
def engine(request):
    with contextlib.closing(Engine(getattr(request, "param", 128))) as engine:
        yield engine


@pytest.mark.parametrize(("engine", "dtype"), [(128, np.uint8), (384, np.int16)], indirect=["engine"])
def test_tokens_are_arrays_with_their_routing_and_credit(client, engine, dtype):
    shape = {"layers": LAYERS, "top_k": TOP_K}
    result = client.run(engine.request(shape, credit={"utility": "reward"}))
    tokens = client.tokens(result.id)

    sequence = np.concatenate([tokens.prompt_ids, tokens.response_ids])
    assert (sequence.dtype, sequence.tolist()) == (np.int64, engine.prompts[1] + REPLIES[1])
    assert [tokens.response_ids[start:end].tolist() for start, end in tokens.turn_spans] == REPLIES
    np.testing.assert_array_equal(tokens.response_logprobs, -0.5 * tokens.response_mask)
    assert tokens.routed_experts.dtype == dtype
    np.testing.assert_array_equal(tokens.routed_experts, engine.routing(len(sequence) - 1))
    assert tokens.response_ids[tokens.credit.localized > 0].tolist() == REPLIES[0]
    assert tokens.credit.localized.sum() == pytest.approx(tokens.credit.broadcast.sum())
    first, second = tokens.turn_spans
    assert tokens.weight_spans == (WeightSpan(*first, "1"), WeightSpan(*second, "2"))
    assert (result.weight_versions.min, result.weight_versions.max, result.tool_rewards) == ("1", "2", ())


@pytest.mark.parametrize("by_label", [True, False])
def test_a_paused_trial_has_no_tokens_until_it_is_resumed(client, async_client, engine, id, by_label):
    labels = {"run": id} if by_label else None
    client.pause(labels)
    try:
        client.submit(engine.request(labels={"run": id}), id=id)
        with pytest.raises(TimeoutError):
            client.wait(id, timeout=1.5)
        with pytest.raises(NotFoundError, match="no tokens"):
            client.tokens(id)
        assert isinstance(client.get(id), PendingTrial)
        eventually(lambda: (progress := client.get(id).progress) and progress.doing == "paused")
        client.pause(labels, wait=30)
        assert engine.prompts == []
    finally:
        assert client.resume(labels) == []

    assert client.wait(id).reward == 1
    tokens = asyncio.run(async_client.tokens(id))
    assert (tokens.turn_spans.shape, tokens.routed_experts, tokens.credit) == ((2, 2), None, None)


def test_tool_rewards_are_records(proxy):
    def with_a_tool_reward(_method, forward):
        status, body = forward()
        return status, body | {"tool_rewards": [{"turn": 2, "tool": "lint", "reward": 0.5}]}

    proxy.fault = with_a_tool_reward
    result = Client(proxy.url, token=TOKEN).run({"task": "hello", "agent": {"name": "nop"}})

    assert [(item.turn, item.tool, item.reward) for item in result.tool_rewards] == [(2, "lint", 0.5)]
    assert result.weight_versions is None
