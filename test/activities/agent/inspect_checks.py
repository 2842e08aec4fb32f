"""Inspect's own checks of a sandbox, on the external agent. adapters.test.ts runs them."""

import shlex

import pytest
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
)
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from trialflow import Client, InvalidRequestError

pytestmark = pytest.mark.anyio

GAPS = {
    "test_exec_large_command": "output past 512 KiB loses its middle",
    "test_exec_input_large": "a command and its input may take 32 MiB",
    "test_exec_permission_error": "a command is shell source, so this is exit code 126",
}
NEED_A_PLAIN_USER = (
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
)


class Environment(SandboxEnvironment):
    def __init__(self, box, user):
        super().__init__()
        self.box, self.user = box, user

    async def exec(self, cmd, input=None, cwd=None, env=None, user=None, timeout=None, **_):
        options = {"stdin": input, "cwd": cwd, "env": env, "user": user or self.user, "timeout": timeout}
        try:
            run = await self.box.run(shlex.join(cmd), separate_stderr=True, **options)
        except InvalidRequestError as error:
            raise SandboxUserUnsupportedError(str(error)) if "user" in str(error) else error from None
        if run.timed_out:
            raise TimeoutError
        return ExecResult(run.returncode == 0, run.returncode, run.output, run.stderr)

    async def write_file(self, file, contents, *, user=None):
        await self.box.write(file, contents, user=user or self.user)

    async def read_file(self, file, text=True, *, user=None):
        content = await self.box.read(file, user=user or self.user)
        if len(content) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content

    @classmethod
    async def sample_cleanup(cls, *_, **__):
        pass


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def box():
    with Client().sandbox("plain") as box:
        box.run("chmod 777 .")
        yield box._async
        # Nothing that the checks did has passed for a broken sandbox.
        assert box.submit().stop_reason == "submitted"


@pytest.fixture
async def sandbox_env(request, box):
    name = request.node.originalname
    if name in GAPS:
        request.node.add_marker(pytest.mark.xfail(reason=GAPS[name], strict=True))
    return Environment(box, "nobody" if name in NEED_A_PLAIN_USER else None)
