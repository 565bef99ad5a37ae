"""The way of a task's files: into the sandbox less what is hidden, and on to the check."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from orchestrator.batch.attempt.history import copy_history
from orchestrator.batch.attempt.job import Job
from orchestrator.batch.tasks import Task
from orchestrator.environment.task import as_script
from orchestrator.errors import InputError, SandboxError, SourceError
from orchestrator.files.disk import DiskFull, disk_errors
from orchestrator.files.tree import Entry, Tree, remove_tree
from orchestrator.workspace.repository import git_paths, give_repository
from orchestrator.workspace.rules import is_git_name


def stage(job: Job, target: Path) -> Path:
    """Make the workspace as the set-up gets it. One that hides something loses its history, which may hold the same."""
    origin = job.task.workspace
    target.mkdir(parents=True)
    try:
        repositories, mean_size = _copy_files(origin, set(job.hidden), target) if origin else ([], 0)
        for path in job.task.attachments:
            _lay(path, Tree(target), PurePosixPath(path.name), ())
    except DiskFull:
        raise
    except (SandboxError, PermissionError) as error:
        raise InputError(f"cannot copy the workspace {origin}: {error}") from None
    if "" not in repositories:
        give_repository(target, None, mean_file_size=mean_size)
    for place in repositories:
        assert origin
        try:
            copy_history(origin / place, target / place)
        except SourceError:
            # A `.git` further down may be a leftover or a test's fixture.
            if not place:
                raise
            remove_tree(target / place / ".git")
    return target


def _copy_files(origin: Path, hidden: set[str], target: Path) -> tuple[list[str], float]:
    """Returns where the repositories are whose history may follow, and the files' mean size."""
    left_out, repositories, sizes = {*hidden, *git_paths(origin)[0]}, [], []

    def skip(entry: Entry) -> bool:
        if entry.name == ".git" and not hidden:
            repositories.append(entry.path.rpartition("/")[0])
        sizes.append(entry.stat.st_size)
        # Running a check by hand leaves its bytecode beside it.
        return is_git_name(entry.name) or entry.path in left_out or (bool(hidden) and entry.name == "__pycache__")

    Tree(origin).copy_to(Tree(target), skip=skip)
    return repositories, sum(sizes) / max(len(sizes), 1)


def copy_in(staged: Path, workspaces: Tree, under: str) -> None:
    with disk_errors("copy the workspace in"):
        workspaces.make_folder(under)
        workspaces.put_all(replace(entry, path=f"{under}/{entry.path}") for entry in Tree(staged).walk())


def discard(workspaces: Tree, name: str) -> None:
    # Out of the sandbox's reach first, so that nothing is swapped for a link while it is being removed.
    gone = workspaces.root.with_name(f"discarded-{name}")
    # Only root can move a folder that it may not write to. The other errors mean that it is a link.
    with suppress(OSError, NotImplementedError, ValueError):
        (workspaces.root / name).chmod(0o700, follow_symlinks=False)
    with suppress(OSError, SandboxError):
        (workspaces.root / name).rename(gone)
        gone.unlink() if gone.is_symlink() else remove_tree(gone)


def add_check_files(task: Task, copy: Path, scripts: Collection[str] = ()) -> None:
    """Lay the check's files over a copy that no sandbox can write, in place of whatever the agent put there.

    Those with a name in `scripts` are made fit to run, however they were saved.
    """
    tree = Tree(copy)
    for source in task.check_files:
        place = PurePosixPath(task.place_of(source))
        for folder in reversed(place.parents):
            _make_room(copy / folder, folder=True)
        _lay(source, tree, place, scripts)


def _lay(source: Path, tree: Tree, place: PurePosixPath, scripts: Collection[str]) -> None:
    _make_room(tree.root / place, folder=source.is_dir())
    if source.is_dir():
        for child in source.iterdir():
            if child.name not in (".git", "__pycache__") and child.exists():
                _lay(child, tree, place / child.name, scripts)
    elif place.name in scripts and (text := as_script(source)) is not None:
        tree.write(str(place), text, 0o755)
    else:
        with source.open("rb") as file:
            tree.write(str(place), iter(lambda: file.read(1 << 20), b""), source.stat().st_mode & 0o755 | 0o400)


def _make_room(path: Path, *, folder: bool) -> None:
    if not (folder and path.is_dir() and not path.is_symlink()):
        remove_tree(path)
    if folder:
        path.mkdir(exist_ok=True)
        # Python would run planted bytecode in place of a check file's source.
        remove_tree(path / "__pycache__")
