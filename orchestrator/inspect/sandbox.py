"""Inspect's sandbox interface over one service of an `Environment`."""

import errno
import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from orchestrator import aio
from orchestrator.environment.transfer import CopyFailed
from orchestrator.errors import InfrastructureError, InputError, LimitExceeded, SandboxDied
from orchestrator.image.dockerfile import ensure_image
from orchestrator.inspect.config import FILES, Config, is_same_for_all_samples, spec_of, with_own_command
from orchestrator.options import SandboxOptions
from orchestrator.sandbox.cleanup import collect_garbage

_NAME = "orchestrator"
_ERRNO = {os.strerror(number): number for number in errno.errorcode}


@sandboxenv(name=_NAME)
class OrchestratorSandbox(SandboxEnvironment):
    """`environment` is the sample's whole environment, of which this is the service `service`."""

    def __init__(self, environment: aio.Environment, service: str) -> None:
        super().__init__()
        self.environment, self.service = environment, service

    @classmethod
    def config_files(cls) -> list[str]:
        return list(FILES)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * (os.cpu_count() or 1)

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        def prepare() -> None:
            options = SandboxOptions()
            collect_garbage(options.state)
            if is_same_for_all_samples(config):
                for service in spec_of(config, {}).services.values():
                    ensure_image(service.image, options)

        await aio.in_thread(prepare)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        def make() -> aio.Environment:
            # Inspect's display has the terminal by now.
            options = SandboxOptions(quiet=True)
            return aio.Environment(with_own_command(spec_of(config, metadata), options), options)

        environment = await (await aio.in_thread(make)).start()
        # Inspect takes the first for the default.
        return {name: cls(environment, name) for name in (environment.spec.main, *environment.spec.services)}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, SandboxEnvironment], interrupted: bool
    ) -> None:
        await next(iter(environments.values())).as_type(cls).environment.stop()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        if not cleanup:
            logging.getLogger(__name__).warning(
                "The sandboxes run until this process ends. `orchestrator gc` or the next eval then removes them."
            )

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        if id:
            raise InputError("sandboxes cannot be removed one by one", hint=f"inspect sandbox cleanup {_NAME}")
        for name in await aio.in_thread(lambda: collect_garbage(SandboxOptions().state)):
            print(f"removed {name}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        with _inspect_errors():
            done = await self.environment.exec(
                cmd,
                input=input or b"",
                user=user or "",
                # Inspect's Docker provider takes any value, such as a number from a sample's metadata.
                env={name: str(value) for name, value in (env or {}).items()},
                cwd=cwd,
                timeout=timeout or None,
                max_output=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
                service=self.service,
            )
        if done.timed_out:
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, done.output or None, reason="command")
        if (done.exit_code, done.output) == (126, f"{cmd[0]}: {os.strerror(errno.EACCES)}\n"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(done.exit_code == 0, done.exit_code, done.stdout, done.stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _inspect_errors(file):
            await self.environment.write_file(file, contents, user=_file_user(user), service=self.service)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _inspect_errors(file):
            content = await self.environment.read_file(file, limit=limit, user=_file_user(user), service=self.service)
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        if not self.environment.is_running:
            raise ConnectionError(f"the service {self.service} is not running")
        service = self.environment.blocking.service(self.service)
        name = service.container.container.name
        flags = "--user", user or service.user or "0", "--workdir", service.workdir
        command = shlex.join(["docker", "exec", "-it", *flags, name, "bash", "-l"])
        return SandboxConnection(type=_NAME, command=command, container=name)


def _file_user(user: str | None) -> str:
    if user == "":
        raise SandboxUserUnsupportedError("a file's user must not be empty")
    return user or ""


@contextmanager
def _inspect_errors(file: str = "") -> Iterator[None]:
    """Inspect shows these errors to the model, and lets the sample go on. Any other would end it."""
    try:
        yield
    except CopyFailed as error:
        why = error.cause.rpartition(": ")[2]
        if why.startswith(("the image has no user", "the image has no group")):
            raise SandboxUserUnsupportedError(why) from error
        raise OSError(_ERRNO.get(why, errno.EIO), why, file) from error
    except InfrastructureError as error:
        if isinstance(error, LimitExceeded) and not isinstance(error, SandboxDied):
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
        raise SandboxUnavailableError(error.cause) from error
