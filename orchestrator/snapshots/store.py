"""Folders of snapshots. A snapshot appears in one, and leaves it, in a single step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from orchestrator.errors import InputError
from orchestrator.files.disk import disk_errors
from orchestrator.files.locks import private_folder, remove_abandoned, scratch_folder
from orchestrator.snapshots.manifest import Name
from orchestrator.text import one_line

_DRAFT = ".snapshot-draft-"
_NAME = TypeAdapter(Name)


def store_of(home: Path, folder: Path | str | None = None) -> Path:
    return private_folder(home, "snapshots") if folder is None else Path(folder).expanduser().resolve()


def is_name(text: str) -> bool:
    with suppress(ValidationError):
        return bool(_NAME.validate_python(text))
    return False


def members(store: Path) -> list[Path]:
    return sorted(path for path in store.glob("*") if is_name(path.name) and path.is_dir() and not path.is_symlink())


@contextmanager
def _draft(store: Path) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            with disk_errors(f"change the snapshots in {store}"):
                store.mkdir(parents=True, exist_ok=True)
                draft = stack.enter_context(scratch_folder(store, _DRAFT))
        except OSError as error:
            raise InputError(f"cannot keep snapshots in {store}: {error.strerror}") from None
        yield draft


@contextmanager
def adding(store: Path, name: str) -> Iterator[Path]:
    """A folder to fill, which becomes the snapshot `name` if the block succeeds."""
    if not is_name(name):
        raise InputError(f"{one_line(str(name))!r} cannot name a snapshot", hint="up to 100 letters, digits and . _ -")
    taken = InputError(f"{store / name} already exists", hint="choose another name, or remove that snapshot")
    if (store / name).exists():
        raise taken
    with _draft(store) as draft:
        (draft / name).mkdir(mode=0o700)
        yield draft / name
        try:
            (draft / name).rename(store / name)
        except OSError:
            if (store / name).exists():
                raise taken from None
            raise


def remove(path: Path) -> None:
    with _draft(path.parent) as draft, suppress(FileNotFoundError):
        path.rename(draft / path.name)


def remove_abandoned_drafts(home: Path) -> None:
    remove_abandoned(store_of(home), _DRAFT)
