import os
import subprocess
import sys

import numpy as np
from documented import block_in
from support import LIMIT_SEC, ROOT, TOKEN


def run_example(name, *args, **env):
    command = [sys.executable, ROOT / "python/examples" / name, *args]
    return subprocess.check_output(command, env=os.environ | env, text=True, timeout=LIMIT_SEC)


def test_the_client_example_prints_a_group(deployment, policy):
    output = run_example(
        "groups.py", policy.url, "solve", "hello", TRIALFLOW_URL=deployment.url, TRIALFLOW_TOKEN=TOKEN
    )

    assert output == "hello: rewards [1. 1.], advantages [0. 0.]\n"


def test_temporals_own_sdk_runs_a_trial_that_the_gateway_then_knows(deployment, client, policy):
    address = f"127.0.0.1:{deployment.temporal['port']}"
    output = run_example("temporal_sdk.py", policy.url, "solve", "hello", TEMPORAL_ADDRESS=address)

    id, status, reward = output.split()
    assert (status, reward) == ("scored", "1")
    assert client.get(id).reward == 1


def test_the_manuals_first_example(deployment, policy, monkeypatch, capsys):
    monkeypatch.setenv("TRIALFLOW_TOKEN", TOKEN)
    code = block_in("python.md", "run_group(request, n=8)").replace("fix-parser", "hello")
    exec(code.replace("http://127.0.0.1:11000", deployment.url).replace("http://127.0.0.1:8000", policy.url))

    trial, group, *completed = capsys.readouterr().out.splitlines()
    assert trial == "scored 1.0"
    assert group.endswith(f"{np.ones(8)} {np.zeros(8)}")
    assert sorted(completed) == [f"{index} 1.0" for index in range(4)]


def test_the_manuals_example_of_a_weight_update(client, engine):
    engine.scripts.append("solves")
    result = client.run(engine.request(task="hello", credit={"utility": "reward", "control": False}))
    updates = []
    names = {
        "client": client,
        "result": result,
        "group_advantage": 2.0,
        "update_weights": lambda: updates.append(1),
    }
    exec(block_in("python.md", "update_weights"), names)

    trained = names["tokens"].response_mask.sum()
    assert np.isclose(names["advantage"].sum(), (2.0 + 0.1) * trained)
    assert updates == [1]
