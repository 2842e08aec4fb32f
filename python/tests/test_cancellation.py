import asyncio
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
from support import LIMIT_SEC, TOKEN, eventually

from trialflow import AsyncClient, BackstopError, Client, NotFoundError


@pytest.fixture
def start_script(deployment, policy, id):
    """A trainer of its own process. The trials of `hold` have the label run=<id>."""
    processes = []

    def start(code):
        requests = f"hold, solve = {policy.request('hold', labels={'run': id})}, {policy.request()}"
        script = f"import asyncio\nfrom trialflow import *\n{requests}\n{code}"
        env = {"TRIALFLOW_URL": f"http://localhost:{deployment.port}", "TRIALFLOW_TOKEN": TOKEN}
        # A shell's background job inherits an ignored SIGINT.
        script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{script}"
        command = [sys.executable, "-c", script]
        processes.append(subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def outcomes(client, id):
    return [client.wait(trial.id).status for trial in eventually(lambda: client.list_trials({"run": id}))]


def test_cancelling_the_task_cancels_its_group_even_when_it_is_cancelled_again(
    async_client, client, policy, id
):
    async def main():
        task = asyncio.create_task(async_client.run_group(policy.request("hold"), n=2, id=id))
        await asyncio.to_thread(policy.asked, "hold", 2)
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0)
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert [member.status for member in client.wait_group(id).members] == ["aborted"] * 2


def test_a_cancel_that_overtakes_its_submission_keeps_the_trial_from_running(proxy, client, policy, id):
    cancelled, delivered = threading.Event(), threading.Event()

    def delay_the_put(method, forward):
        if method != "PUT":
            return forward()
        cancelled.wait(LIMIT_SEC)
        forward()
        delivered.set()

    async def main():
        task = asyncio.create_task(AsyncClient(proxy.url, token=TOKEN).run(policy.request(), id=id))
        await asyncio.to_thread(eventually, lambda: proxy.sent("PUT"))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    proxy.fault = delay_the_put
    asyncio.run(main())
    cancelled.set()
    assert delivered.wait(LIMIT_SEC)
    assert (client.wait(id).status, policy.calls) == ("aborted", [])


@pytest.mark.parametrize("call", ["Client().run(hold)", "asyncio.run(AsyncClient().run(hold))"])
def test_ctrl_c_cancels_the_trial(start_script, client, policy, id, call):
    trainer = start_script(call)
    policy.asked("hold")
    trainer.send_signal(signal.SIGINT)

    assert trainer.communicate(timeout=LIMIT_SEC)[1].endswith("KeyboardInterrupt\n")
    assert outcomes(client, id) == ["aborted"]


def test_a_second_ctrl_c_in_a_stream_is_a_keyboard_interrupt_too(start_script):
    trainer = start_script("""
import signal, threading
from trialflow._background import iterate

async def slow_to_clean_up():
    for _ in range(2):
        try:
            await asyncio.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(0.5)
        except asyncio.CancelledError:
            pass
    yield

next(iterate(slow_to_clean_up()))
""")

    errors = trainer.communicate(timeout=LIMIT_SEC)[1]
    assert errors.endswith("KeyboardInterrupt\n")
    assert "already running" not in errors


def test_breaking_out_of_as_completed_cancels_the_rest(client, policy, id):
    for _ in client.as_completed([policy.request("hold", labels={"run": id}), policy.request()]):
        break

    assert outcomes(client, id) == ["aborted"]


@pytest.mark.parametrize(
    "code",
    [
        "results = Client().as_completed([hold, solve]); next(results)",
        "async def main():\n async for _ in AsyncClient().as_completed([hold, solve]): break\n"
        "asyncio.run(main())",
    ],
    ids=["blocking", "async"],
)
def test_exiting_with_results_unread_cancels_the_rest(start_script, client, id, code):
    trainer = start_script(code)

    assert (trainer.communicate(timeout=LIMIT_SEC)[1], trainer.returncode) == ("", 0)
    assert outcomes(client, id) == ["aborted"]


def test_a_refused_request_ends_as_completed_and_cancels_the_rest(proxy, client, policy, id):
    def refused_later(_method, forward):
        reply = forward()
        if reply[0] == 404:
            policy.asked("hold")
        return reply

    proxy.fault = refused_later
    requests = [policy.request("hold", labels={"run": id}), policy.request(task="nope")]
    with pytest.raises(NotFoundError):
        list(Client(proxy.url, token=TOKEN).as_completed(requests))

    assert outcomes(client, id) == ["aborted"]


def test_the_backstop_is_sent_and_reaching_it_cancels_the_trial(proxy, client, policy, id):
    # The gateway would end the trial before the backstop, so it is given one with far more time.
    client.submit(policy.request("hold"), id=id)
    accepted = 200, client.get(id).raw
    proxy.fault = lambda method, forward: accepted if method == "PUT" else forward()

    with pytest.raises(BackstopError, match=r"within 2 s\. It was cancelled"):
        Client(proxy.url, token=TOKEN, backstop=2).run(
            policy.request("hold", limits={"max_seq_len": 9}), id=id
        )

    assert json.loads(proxy.sent("PUT")[0][1])["limits"] == {"max_seq_len": 9, "client_timeout_sec": 2}
    assert client.wait(id).status == "aborted"


def test_a_result_that_turns_up_at_the_backstop_is_not_thrown_away(proxy, client, policy, id):
    client.submit(policy.request("hold"), id=id)
    pending = 200, client.get(id).raw
    policy.release.set()
    client.wait(id)
    replies = {"PUT": pending, "GET": None}
    proxy.fault = lambda method, forward: replies[method] if method in replies else forward()

    assert Client(proxy.url, token=TOKEN, backstop=2).run(policy.request("hold"), id=id).reward == 1
