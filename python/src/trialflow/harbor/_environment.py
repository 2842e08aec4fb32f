import os
import shlex
import tempfile
import uuid
from pathlib import Path
from typing import Any

from harbor.environments import tar_transfer
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities

from .._async_client import AsyncClient
from .._requests import merged
from .._results import Json
from .._sandbox import AsyncSandbox

DAY_SEC = 86_400
UNSUPPORTED = ("override_cpus", "override_memory_mb", "override_storage_mb", "override_gpus", "mounts")
# Harbor keeps the time, and its set-up and verifier are commands too. Its shell is no login shell.
REQUEST = {
    "agent": {"login_shell": False},
    "limits": {"agent_timeout_sec": DAY_SEC - 3600, "client_timeout_sec": DAY_SEC},
}


class SandboxEnvironment(BaseEnvironment):
    """For `harbor run --env trialflow.harbor:SandboxEnvironment`. Harbor runs its agent and its own verifier.

    Args:
        url: The gateway. Else TRIALFLOW_URL.
        upload: False names the task by its folder's name, for a deployment that has it already.
        request: More fields of the trial's request, such as `labels`.
        sandbox: One that is already made, in place of all these.
    """

    def __init__(
        self,
        *args: Any,
        url: str | None = None,
        upload: bool = True,
        request: Json | None = None,
        sandbox: AsyncSandbox | None = None,
        **options: Any,
    ) -> None:
        if given := [name for name in UNSUPPORTED if options.get(name)]:
            raise ValueError(f"trialflow builds the sandbox as the task says, so it cannot take {given[0]}.")
        super().__init__(*args, **options)
        folder = Path(self.environment_dir).parent
        task = {"task": folder if upload else folder.name, "labels": {"harbor.trial": self.session_id[:180]}}
        self.sandbox = sandbox or AsyncClient(url).sandbox(merged(merged(REQUEST, task), request or {}))

    @staticmethod
    def type() -> str:
        return "trialflow"

    @property
    def capabilities(self) -> Any:
        # The host refuses a task that its kind of sandbox cannot honour.
        allowlist = ("", "_hostnames", "_wildcard_hostnames", "_ipv4_addresses", "_ipv4_cidrs")
        kinds = {f"network_allowlist{kind}": True for kind in allowlist}
        return EnvironmentCapabilities(gpus=True, disable_internet=True, **kinds)

    @classmethod
    def resource_capabilities(cls) -> Any:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if Path(self.environment_dir).name != "environment":
            raise ValueError(
                "trialflow cannot lend Harbor a separate verifier's sandbox. Use `trialflow run`."
            )

    async def start(self, force_build: bool) -> None:
        await self.sandbox.start()
        if self.sandbox.steps > 1:
            await self.sandbox.close()
            raise ValueError("Harbor and trialflow would both set up this task's steps. Use `trialflow run`.")

    async def stop(self, delete: bool) -> None:
        await self.sandbox.close()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: float | None = None,
        user: str | int | None = None,
    ) -> Any:
        run = await self.sandbox.run(
            command,
            timeout=timeout_sec or DAY_SEC,
            cwd=cwd,
            env=self._merge_env(env),
            user=self._resolve_user(user),
            separate_stderr=True,
        )
        if run.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=run.output, stderr=run.stderr, return_code=run.returncode)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.sandbox.upload(source_path, str(target_path), user="root")
        if os.access(source_path, os.X_OK):
            await self._as_root(f"chmod +x -- {shlex.quote(str(target_path))}")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        await self.sandbox.download(str(source_path), target_path, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        remote = f"/tmp/{uuid.uuid4()}.tar.gz"
        with tempfile.TemporaryDirectory() as folder:
            tar_transfer.pack_dir_to_file(source_dir, Path(folder, "sent.tar.gz"))
            await self.sandbox.upload(Path(folder, "sent.tar.gz"), remote, user="root")
        unpack = tar_transfer.remote_unpack_command(remote, str(target_dir), no_same_owner=True)
        await self._as_root(f"{unpack} && rm {remote}")

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_dir_with_exclusions(source_dir=str(source_dir), target_dir=target_dir, exclude=[])

    async def _as_root(self, command: str) -> None:
        result = await self.exec(command, user="root")
        if result.return_code != 0:
            raise RuntimeError(f"`{command}` failed in the sandbox: {result.stderr}")
