"""`Environment` and `IsolatedServer` for asyncio."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from orchestrator.aio.threads import in_thread, on_loop
from orchestrator.aio.wrapper import Wrapper, arguments_of, threaded
from orchestrator.environment.environment import Environment
from orchestrator.environment.spec import EnvironmentSpec
from orchestrator.options import SandboxOptions
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.policy.plan import Plan
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox.commands import MAX_OUTPUT, Completed


class AsyncEnvironment(Wrapper[Environment]):
    """Run an `orchestrator.Environment` from asyncio. The arguments are the same, and methods are coroutines."""

    @arguments_of(Environment)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.blocking = Environment(*args, **kwargs)

    @property
    def spec(self) -> EnvironmentSpec:
        return self.blocking.spec

    @property
    def options(self) -> SandboxOptions:
        return self.blocking.options

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        input: str | bytes = b"",
        user: str | int = "",
        env: Mapping[str, str] = {},
        cwd: str | None = None,
        timeout: float | None = 600,
        on_output: Callable[[bytes, bool], object] | None = None,
        max_output: int = MAX_OUTPUT,
        service: str = "",
    ) -> Completed:
        """Run a command in a service. Cancelling the call kills every process that the command started.

        Args:
            command: An argument list, or a string to run in `sh`.
            input: The command's standard input.
            user: A user name or id. The default is the service's user.
            env: Variables to add to the service's environment.
            cwd: The working directory. The default is the service's.
            timeout: Seconds after which the command is killed, or None for no limit.
            on_output: Receives each chunk of output, and whether it is from standard error. It runs on the event loop,
                and may be a coroutine function.
            max_output: The number of bytes to keep from the end of each stream.
            service: The service's name. The default is the main service.

        Returns:
            The exit code and output.
        """
        sink = on_loop(on_output) if on_output else None
        run = partial(self.blocking.exec, command, input=input, user=user, env=env, cwd=cwd, timeout=timeout)
        return await in_thread(lambda: run(on_output=sink, max_output=max_output, service=service))

    read_file = threaded(Environment.read_file)
    write_file = threaded(Environment.write_file)
    upload = threaded(Environment.upload)
    download = threaded(Environment.download)
    set_network = threaded(Environment.set_network)
    logs = threaded(Environment.logs)
    audit = threaded(Environment.audit)
    breaches = threaded(Environment.breaches)


class AsyncIsolatedServer(Wrapper[IsolatedServer]):
    """Run an `orchestrator.IsolatedServer` from asyncio. The arguments are the same, and methods are coroutines."""

    @arguments_of(IsolatedServer)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.blocking = IsolatedServer(*args, **kwargs)

    @classmethod
    async def attach(cls, name: str, options: Options | None = None) -> Self:
        """Connect to a server that another process has started.

        Args:
            name: The name that `orchestrator ls` shows, or a unique prefix of it.
            options: Options whose `home` is the state directory of that process.

        Returns:
            An object that controls the running server.
        """
        return cls.around(await in_thread(lambda: IsolatedServer.attach(name, options)))

    async def sibling(self, data_root: Path | str | None = None) -> Self:
        """Create a server with this one's image and plan.

        Args:
            data_root: The new server's data root. The default is a temporary directory.

        Returns:
            A server that has not been started.
        """
        return self.around(await in_thread(lambda: self.blocking.sibling(data_root)))

    @property
    def options(self) -> Options:
        return self.blocking.options

    @property
    def port(self) -> int:
        return self.blocking.port

    @property
    def base_url(self) -> str:
        return self.blocking.base_url

    @property
    def image(self) -> str:
        return self.blocking.image

    @property
    def data_root(self) -> Path:
        return self.blocking.data_root

    @property
    def attestation(self) -> dict[str, Any]:
        return self.blocking.attestation

    @property
    def plan(self) -> Plan:
        return self.blocking.plan

    @property
    def stdio_path(self) -> Path | None:
        return self.blocking.stdio_path

    @property
    def stop_unconfirmed(self) -> list[str]:
        return self.blocking.stop_unconfirmed

    @property
    def stop_grace_sec(self) -> float:
        return self.blocking.stop_grace_sec

    @stop_grace_sec.setter
    def stop_grace_sec(self, grace_seconds: float) -> None:
        self.blocking.stop_grace_sec = grace_seconds

    # Only the server's answer has the id by which the task can be cancelled, so that is waited for.
    submit = threaded(
        IsolatedServer.submit,  # type: ignore[arg-type]  # mypy fears a field named `self`
        partial(IsolatedServer.cancel_task, cascade=True),
        finish=True,
    )
    copy_in = threaded(IsolatedServer.copy_in, lambda _, workspace: workspace.discard())
    prepare = threaded(IsolatedServer.prepare)
    detach = threaded(IsolatedServer.detach)
    request = threaded(IsolatedServer.request)
    exec = threaded(IsolatedServer.exec)
    logs = threaded(IsolatedServer.logs)
    audit = threaded(IsolatedServer.audit)
    head = threaded(IsolatedServer.head)
    export_bundle = threaded(IsolatedServer.export_bundle)
    snapshot = threaded(IsolatedServer.snapshot)
    wait_task = threaded(IsolatedServer.wait_task)
    cancel_task = threaded(IsolatedServer.cancel_task)
    hurry_task = threaded(IsolatedServer.hurry_task)
    current_sha = threaded(IsolatedServer.current_sha)
    wait_for_health = threaded(IsolatedServer.wait_for_health)
    wait_for_absorb = threaded(IsolatedServer.wait_for_absorb)
