"""The options of a run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator

from orchestrator.agent import Budget, Timeouts
from orchestrator.batch.records import Mode
from orchestrator.errors import InputError
from orchestrator.options.fields import Duration, Group, Items, OptionalLocation, Pairs, option
from orchestrator.ouroboros.options import LaunchOptions

if TYPE_CHECKING:
    from orchestrator.options.fields import Parsed

    _ModeField: TypeAlias = Parsed[Mode, str]
else:
    _ModeField = Mode

MAX_LANES = 4096
MAX_REPEAT = 1000


def _check_scheduler_address(address: str) -> str:
    parts = urlsplit(address if "://" in address else f"tcp://{address}")
    # A LocalCluster of threads has an inproc:// address, with no port.
    if parts.scheme != "inproc" and not (parts.scheme in ("tcp", "tls") and parts.hostname and parts.port):
        raise ValueError("expected tcp://HOST:PORT or tls://HOST:PORT")
    return address


def _require_column_name(value: Any) -> Any:
    if value is None:
        raise ValueError("it takes OURS=THEIRS, as in id=task_id")
    return value


class Selection(Group, frozen=True, title="Task selection"):
    """The tasks of a run. The manifest records the digest of each."""

    id: Items[str] = option((), "Run only the task with this id.", "effect", "own")
    tag: Items[str] = option((), "Run only tasks with this tag.", "effect", "own")
    exclude: Items[str] = option((), "Exclude tasks whose id equals or matches this pattern.", "effect", "own")
    limit: int | None = option(None, "Run only the first N tasks.", "effect", "own", ge=1)
    repeat: int = option(1, "Score each task N times, for pass@k.", "effect", "own", ge=1, le=MAX_REPEAT)
    held_out: OptionalLocation = option(
        None, "In evolve mode, a file of tasks that score every generation without training it.", "effect"
    )
    image: str | None = option(
        None, "Image name, or directory with a Dockerfile, for tasks that set none.", "effect", "own"
    )
    server: Pairs[Any] = option({}, "NAME=VALUE: a field for the server, on tasks that lack it.", "value", "own")
    field: Pairs[Annotated[str, BeforeValidator(_require_column_name)]] = option(
        {}, "OURS=THEIRS: the task file's own name for a field, as in id=task_id.", "effect", "own"
    )


class Execution(Group, frozen=True, title="Execution"):
    """Options that choose the agent, the run directory, concurrency and retries."""

    out: OptionalLocation = option(None, "The run directory. An existing run in it is resumed.", "no", "own")
    agent: Literal["ouroboros", "oracle", "nop"] = option(
        "ouroboros", "The agent: `oracle` runs the tasks' solutions, and `nop` does nothing.", "value"
    )
    mode: _ModeField = option(Mode.FRESH, "One server per task, one per lane, or an evolving one per lane.", "effect")
    lanes: int | None = option(
        None, "Concurrent tasks. Default: by host capacity; in evolve mode, 1.", "effect", "own", ge=1, le=MAX_LANES
    )
    rescore: bool = option(False, "Run changed checks on the stored work, without model calls.", "no", "own")
    redo: Items[str] = option((), "Run the agent again on the task with this id.", "no", "own")
    retries: int = option(2, "Retries after an error. Default: 2.", "no", "own", ge=0)
    max_errors: int = option(5, "Stop after N consecutive errors. Default: 5.", "no", "own", ge=1)
    cluster: Annotated[str, AfterValidator(_check_scheduler_address)] | None = option(
        None, "Address of a Dask scheduler, whose workers run the lanes.", "no", "own"
    )
    lease: Duration = option(30.0, "Heartbeat timeout of a cluster worker. Default: 30s.", "no")

    @property
    def folder(self) -> Path:
        if self.out is None:
            raise InputError("no run directory was specified", hint="--out DIR")
        return self.out.resolve()


class RunOptions(Selection, Execution, Timeouts, Budget, LaunchOptions):
    """Configure a benchmark run with keyword arguments.

    It accepts every field of `Options`, `Paths`, `Selection`, `Execution`, `Timeouts` and `Budget`.

    Raises:
        InputError: An option is unknown or invalid.
    """

    @property
    def selection(self) -> Selection:
        return self.extract_group(Selection)

    @property
    def execution(self) -> Execution:
        return self.extract_group(Execution)

    @property
    def timeouts(self) -> Timeouts:
        return self.extract_group(Timeouts)

    @property
    def budget(self) -> Budget:
        return self.extract_group(Budget)
