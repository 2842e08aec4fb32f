import asyncio
import gc
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest
from documented import block_in
from support import LIMIT_SEC, ROOT, SOLVE, TOKEN, eventually

from trialflow import AsyncClient, Client, InvalidRequestError, TrialEndedError


def test_the_manuals_example(deployment, monkeypatch, capsys):
    monkeypatch.setenv("TRIALFLOW_URL", deployment.url)
    monkeypatch.setenv("TRIALFLOW_TOKEN", TOKEN)
    task = ROOT / "examples/tasks/fix-parser"
    shutil.copytree(task, deployment.folder / "tasks/fix-parser")
    names = {}
    exec(block_in("own-loop.md", "cat parse.sh"), names)

    assert (task / "environment/parse.sh").read_text() in capsys.readouterr().out
    assert names["reward"] == 0


def test_commands_and_files(client, tmp_path):
    data = os.urandom(5_000_000)
    (tmp_path / "sent").write_bytes(data)
    with client.sandbox("hello", instruction="Mine.", env={"A": "a"}) as box:
        assert box.instruction == "Mine."
        run = box.run('cat; echo "$A$B" >&2; exit 2', stdin=b"in", env={"B": "b"}, separate_stderr=True)
        assert (run.output, run.stderr, run.returncode, run.timed_out) == ("in", "ab\n", 2, False)
        box.upload(tmp_path / "sent", "a/b")
        box.download("a/b", tmp_path / "back")
        assert (tmp_path / "back").read_bytes() == box.read("a/b") == data
        for path, error in [
            ("no", FileNotFoundError),
            ("a", IsADirectoryError),
            ("/etc/passwd", PermissionError),
        ]:
            with pytest.raises(error, match=path):
                box.download(path, tmp_path / "back")
        assert sorted(os.listdir(tmp_path)) == ["back", "sent"]
        box.write("hello.txt", "hello\n")
        assert box.submit().reward == 1


def test_a_lost_reply_and_a_restarted_gateway_run_nothing_twice(proxy, deployment):
    with Client(proxy.url, token=TOKEN).sandbox("hello") as box:
        losses = iter([True, True])
        proxy.fault = lambda _, forward: (forward(), None)[next(losses, False)]
        assert box.run("echo x >>ran; wc -l <ran").output == "1\n"

    with Client(deployment.url, token=TOKEN).sandbox("hello") as box:
        deployment.kill_gateway()
        restart = threading.Timer(0.5, deployment.start_gateway)
        restart.start()
        box.run(SOLVE)
        restart.join()
        assert box.submit().reward == 1


def test_leaving_cancels_only_what_could_still_act(client):
    with pytest.raises(KeyError), client.sandbox("hello") as left:
        raise KeyError
    assert client.wait(left.id).status == "aborted"

    with pytest.raises(TrialEndedError), client.sandbox("hello", agent={"max_turns": 1}) as ended:  # noqa: PT012
        ended.run(SOLVE)
        ended.run("true")
    assert (ended.submit().reward, ended.submit().stop_reason) == (1, "max_turns")

    dropped = client.sandbox("hello")
    dropped.start()
    id = dropped.id
    del dropped
    eventually(lambda: gc.collect() + 1 and client.get(id).status == "aborted")


def test_a_sandbox_that_is_open_when_python_exits_is_cancelled(deployment, client, id):
    code = f"import trialflow; box = trialflow.Client().sandbox('hello', id='{id}'); box.start()"
    env = os.environ | {"TRIALFLOW_URL": deployment.url, "TRIALFLOW_TOKEN": TOKEN}
    subprocess.run([sys.executable, "-c", code], env=env, check=True, timeout=LIMIT_SEC)

    assert (client.wait(id).status, client.wait(id).abort_reason) == ("aborted", None)


def test_an_owner_that_blocks_its_event_loop_keeps_its_trial(async_client, engine):
    async def main():
        engine.scripts.append("solves")
        request = engine.request(task="hello") | {"agent": {"idle_timeout_sec": 2}}
        async with async_client.sandbox(request) as box:
            await asyncio.gather(box.run("until [[ -e go ]]; do sleep 0.05; done"), box.run("touch go"))
            time.sleep(3)
            messages = [{"role": "user", "content": box.instruction}]
            for _ in range(2):
                messages.append(await box.chat(messages))
                run = await box.run(messages[-1]["content"].split("\n")[1])
                messages.append({"role": "user", "content": run.output or "Nothing."})
            return await box.submit(), await async_client.tokens(box.id)

    result, tokens = asyncio.run(main())
    assert (result.reward, len(tokens.turn_spans)) == (1, 2)


def test_a_folder_is_uploaded_once_for_each_content(proxy, deployment, tmp_path):
    folder = shutil.copytree(deployment.folder / "tasks/hello", tmp_path / "mine")
    (folder / "instruction.md").write_text(f"Unique: {tmp_path}")
    client = AsyncClient(proxy.url, token=TOKEN)

    async def tasks_of(*folders):
        results = await asyncio.gather(*(client.run({"task": f, "agent": {"name": "nop"}}) for f in folders))
        assert [result.reward for result in results] == [0] * len(folders)
        return {result.task for result in results}

    def uploads():
        return [path for path, _ in proxy.sent("PUT")].count("/v1/tasks")

    first = asyncio.run(tasks_of(folder, folder, folder))
    assert asyncio.run(tasks_of(shutil.copytree(folder, tmp_path / "copy"))) == first
    assert (len(first), uploads()) == (1, 1)
    (folder / "instruction.md").write_text(f"Edited: {tmp_path}")
    assert asyncio.run(tasks_of(folder)) != first
    (folder / "task.toml").write_text("broken = ")
    with pytest.raises(InvalidRequestError, match=r"task\.toml"):
        asyncio.run(tasks_of(folder))


def test_an_ending_in_an_early_step_keeps_its_score(client, deployment, tmp_path):
    folder = shutil.copytree(deployment.folder / "tasks/hello", tmp_path / "steps")
    (folder / "task.toml").write_text("".join(f'[[steps]]\nname = "{name}"\n' for name in "abc"))
    for name in "abc":
        (folder / "steps" / name).mkdir(parents=True)
        (folder / "steps" / name / "instruction.md").write_text(name)

    with pytest.raises(TrialEndedError), client.sandbox(folder, agent={"max_turns": 1}) as box:  # noqa: PT012
        box.run(SOLVE)
        box.run("true")

    assert [step.rewards for step in box.submit().steps] == [{"reward": 1}] * 3


def test_the_members_of_a_group_can_be_joined(client, id):
    client.submit_group({"task": "hello", "agent": {"name": "external"}}, n=2, id=id)
    for index, command in enumerate([SOLVE, "true"]):
        with client.join(f"{id}.{index}") as box:
            box.run(command)
            box.submit()

    assert list(client.wait_group(id).rewards) == [1, 0]


def test_a_large_request_gets_its_refusal(client):
    with client.sandbox("hello") as box, pytest.raises(InvalidRequestError, match="32 MiB"):
        box.run("cat", stdin="x" * 40_000_000)
