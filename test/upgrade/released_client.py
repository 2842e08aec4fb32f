"""Takes a gateway's URL. Prints what the installed client reads there, as JSON."""

import base64
import json
import sys

from trialflow import Client

client = Client(sys.argv[1])
oracle = {"task": "hello", "agent": {"name": "oracle"}}
ran = client.run(oracle, id="python")
group = client.run_group(oracle, 2, id="python-group")
tokens = client.tokens("tokens")
read = {
    "reward": ran.reward,
    "group": [group.rewards.tolist(), [member.reward for member in client.member_results(group)]],
    "listed": {
        trial.id: [trial.status, trial.reward, trial.error and trial.error.kind]
        for trial in client.list_trials()
    },
    "credit": [block.delta for block in client.get("tokens").credit.blocks],
    "trajectory": client.trajectory("tokens"),
    "patch": client.patch("tokens").decode(),
    "tokens": {
        "prompt_ids": tokens.prompt_ids.tolist(),
        "response_ids": tokens.response_ids.tolist(),
        "response_mask": tokens.response_mask.tolist(),
        "response_logprobs": tokens.response_logprobs.tolist(),
    },
    "routing": base64.b64encode(tokens.routed_experts.tobytes()).decode(),
}
print(json.dumps(read))
