"""A private copy of a caller's folder inside a sandbox, and the way back for its changes."""

import json
import math
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import InputError, OrchestratorError, SandboxError
from orchestrator.files.disk import DiskFull, clear_setuid, disk_errors
from orchestrator.files.locks import locked
from orchestrator.files.tree import Entry, Tree, remove_tree
from orchestrator.options import SandboxOptions
from orchestrator.waiting import cancel_on
from orchestrator.workspace import commits, filters
from orchestrator.workspace.apply import apply
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.kept import FILES, UNCHECKED, Kept
from orchestrator.workspace.repository import FirstCommit, git_paths, give_repository, is_rules, is_work_tree
from orchestrator.workspace.rules import folded, is_git_name
from orchestrator.workspace.settings import carry_settings, convert_nothing, read_settings
from orchestrator.workspace.sync import FOLDER, Sync, own_signature, signature

WORKSPACES = "/workspaces"


def _is_git(entry: Entry) -> bool:
    return is_git_name(entry.name)


@dataclass(frozen=True)
class Workspace:
    """A copy of a host directory inside a sandbox. Create one with a server's `copy_in`.

    Attributes:
        folder: The sandbox's private directory on the host.
        id: The copy's identifier. Any process can construct a `Workspace` from these two values.
    """

    folder: Path
    id: str

    @property
    def path(self) -> str:
        """The copy's path inside the sandbox."""
        return f"{WORKSPACES}/{self.id}"

    @property
    def _mounted(self) -> Tree:
        return Tree(self.folder / "workspaces", unlock=True)

    @property
    def _state(self) -> Path:
        return self.folder / f"workspace-{self.id}.json"

    @classmethod
    def all_in(cls, folder: Path) -> list["Workspace"]:
        return [cls(folder, path.stem.removeprefix("workspace-")) for path in sorted(folder.glob("workspace-*.json"))]

    @classmethod
    def copy_in(cls, folder: Path, origin: Path | None, owner: int | None, *, home: Path | None = None) -> "Workspace":
        """With the state folder `home`, the copy stands in for the caller's folder: its git behaves as theirs does, and
        its changes outlive the sandbox. Without, it is the same on every machine, and ends with the sandbox.
        """
        workspace = cls(folder, secrets.token_hex(6))
        # It is made where the sandbox cannot see it, so the host's git may run in it.
        draft = Tree(folder / f"draft-{workspace.id}", owner)
        try:
            with disk_errors("write the copy"):
                draft.root.mkdir()
                sync = Sync(str(origin) if origin else None, throwaway=not home)
                sync.home = str(home.absolute()) if home else None
                if origin and (origin / ".git").exists():
                    nested = _fill(draft, origin, sync)
                    give_repository(draft.root, origin)
                else:
                    nested = _fill_and_commit(draft, origin, sync)
                _finish_repositories(draft, origin, nested, sync)
                workspace._remember(sync)
                draft.root.rename(workspace._mounted.root / workspace.id)
        except DiskFull:
            raise
        except (SandboxError, PermissionError) as error:
            raise InputError(f"cannot copy the workspace {origin}: {error}") from None
        finally:
            remove_tree(draft.root)
        return workspace

    def _remember(self, sync: Sync) -> None:
        Tree(self.folder).write(self._state.name, json.dumps(vars(sync)).encode(), 0o600)

    def _recall(self) -> Sync | None:
        with suppress(FileNotFoundError):
            return Sync(**json.loads(self._state.read_bytes()))
        return None

    def export(self, target: Path) -> None:
        """Copy the workspace's files to the host, without `.git`.

        Symbolic links are copied unchecked, so use the result only inside a container.

        Args:
            target: The directory to write.
        """
        self._mounted.copy_to(Tree(target), self.id, skip=_is_git)

    def pull(self, home: Path | None = None) -> list[str]:
        """Apply the changes since the copy, or since the last pull, to the original host directory.

        Changes that are not applied, the task's commits, and host files that would be lost are kept for `orchestrator
        restore`.

        Args:
            home: The state directory in which to keep them, if the workspace has none recorded.

        Returns:
            The paths whose changes were not applied.

        Raises:
            InputError: The original directory no longer exists.
            SandboxError: The copy has been removed.
        """
        with disk_errors("bring a workspace back"), locked(self._state.with_suffix(".lock")):
            if (sync := self._recall()) is None:
                raise SandboxError("the copy of the workspace has been removed", hint="`orchestrator restore`")
            if sync.origin is None:
                return []
            origin = Tree(Path(sync.origin))
            if not origin.root.is_dir():
                raise InputError(f"the workspace {origin.root} has gone, so its changes cannot come back")
            changes = Changes.find(self._mounted, self.id, sync)
            kept = Kept.new(Path(sync.home or home or SandboxOptions().state.home), sync.origin, self.folder.name)
            try:
                held = {*apply(changes, sync, origin, kept), *changes.unsafe}
                _smudge_missed(changes, sync, origin)
                _keep_the_rest(changes, held, sync, kept)
            finally:
                kept.announce()
                self._remember(sync)
        return sorted(held)

    @cancel_on(None)
    def keep_changes(self, home: Path) -> None:
        """Keep what was not pulled, and say so. The caller's folder stays as it is. The sandbox must have ended."""
        try:
            sync = self._recall()
        except (ValueError, TypeError):
            self._keep_whole(Kept.new(home, None, self.folder.name))
            return
        if sync is None or sync.throwaway:
            return
        with locked(self._state.with_suffix(".lock")):
            # Read again, since another process may have been pulling.
            if (sync := self._recall()) and self._mounted.is_folder(self.id):
                kept = Kept.new(home, sync.origin, self.folder.name)
                try:
                    self._keep_as_files(sync, kept)
                    kept.announce()
                except (OrchestratorError, OSError):
                    remove_tree(kept.path)
                    self._keep_whole(Kept.new(home, sync.origin, self.folder.name))
            self._state.unlink(missing_ok=True)

    def _keep_whole(self, kept: Kept) -> None:
        """For a copy that is over a limit, or on a full disk: to move a folder takes neither a walk nor room."""
        if not self._mounted.is_folder(self.id):
            return
        copy = self._mounted.root / self.id
        try:
            target = kept.folder(UNCHECKED).root
            copy.chmod(0o700)
            clear_setuid(copy)
            copy.rename(target)
        except OSError:
            remove_tree(kept.path)
            raise
        kept.announce()

    def _keep_as_files(self, sync: Sync, kept: Kept) -> None:
        changes = Changes.find(self._mounted, self.id, sync, math.inf)
        # What a pull has tried in vain, and has kept for that reason, is not news.
        fresh = {path for path, entry in changes.changed.items() if sync.held.get(path) != own_signature(entry)}
        if fresh or changes.gone:
            kept.pending = vars(replace(sync, copy={path: sync.copy[path] for path in changes.gone}, held={}))
            kept.folder(FILES)
            kept.add_files(changes.walk(fresh))
        _keep_the_rest(changes, set(changes.unsafe), sync, kept)

    def discard(self) -> None:
        """Delete the copy. Changes that were not pulled are lost."""
        # Out of the sandbox's reach first, so that nothing is swapped for a link while it is being removed.
        gone = self.folder / f"draft-{self.id}"
        with suppress(FileNotFoundError):
            (self._mounted.root / self.id).rename(gone)
        remove_tree(gone)
        self._state.unlink(missing_ok=True)


def _fill(draft: Tree, origin: Path, sync: Sync, copied: Callable[[Entry], None] = lambda _: None) -> list[str]:
    """Copy the files. Returns the folders below the top that have a `.git`."""
    git_folders, obeyed = git_paths(origin)
    sync.protected = [folded(path) for path in (*git_folders, *obeyed)]
    nested = []

    def is_left_out(entry: Entry) -> bool:
        if entry.name == ".git" != entry.path:
            nested.append(entry.path.removesuffix("/.git"))
        return _is_git(entry) or entry.path in git_folders

    def entries() -> Iterator[Entry]:
        for entry in Tree(origin).walk(skip=is_left_out, first=is_rules):
            sync.callers[entry.path] = signature(entry.stat)
            yield entry
            copied(entry)

    draft.put_all(entries())
    sync.copy = {entry.path: own_signature(entry) for entry in draft.walk(skip=lambda entry: entry.path == ".git")}
    return nested


def _fill_and_commit(draft: Tree, origin: Path | None, sync: Sync) -> list[str]:
    """`_fill`, for a folder that is no repository."""
    if not sync.throwaway:
        convert_nothing(draft.root)
    with closing(FirstCommit(draft.root)) as first:
        nested = _fill(draft, origin, sync, first.add) if origin else []
        first.commit(files=sum(each != FOLDER for each in sync.copy.values()))
    return nested


def _finish_repositories(draft: Tree, origin: Path | None, nested: list[str], sync: Sync) -> None:
    places = [""]
    if origin and not sync.throwaway:
        places += [f"{path}/" for path in nested if is_work_tree(origin / path)]
        for place in places[0 if (origin / ".git").exists() else 1 :]:
            if place:
                give_repository(draft.root / place, origin / place)
                sync.protected += [folded(place + path) for paths in git_paths(origin / place) for path in paths]
            scripts = carry_settings(draft.root / place, origin / place)
            sync.protected += [folded(str(path.relative_to(origin))) for path in scripts]
    for place in places:
        sync.commits += commits.tips(draft, f"{place}.git").values()
        Tree(draft.root / place / ".git", draft.owner).hand_over()
    draft.hand_over(skip=lambda _: True)


def _smudge_missed(changes: Changes, sync: Sync, origin: Tree) -> None:
    """A version of a file that the copy's filter did not know has come back as git stores it."""
    for place in changes.repositories:
        notes = f"{changes.under}/{place}.git/{filters.MISSED}"
        if (
            changes.tree.is_folder(notes)
            and origin.exists(f"{place}.git")
            and is_work_tree(root := origin.root / place)
        ):
            missed = {entry.name for entry in changes.tree.walk(notes)}
            paths = [path.removeprefix(place) for path in changes.changed if path.startswith(place)]
            if missed and paths:
                for path in filters.smudge_missed(root, paths, missed, filters.drivers_in(read_settings(root))):
                    sync.callers[place + path] = signature(origin.stat(place + path))


def _keep_the_rest(changes: Changes, held: set[str], sync: Sync, kept: Kept) -> None:
    """Keep what cannot go to the caller's folder: the paths that are `held` back, and commits."""
    signatures, known = {}, set(sync.commits)
    for entry in changes.walk(held):
        if not entry.is_folder and sync.held.get(entry.path) != own_signature(entry):
            kept.hold_back(entry)
            signatures[entry.path] = own_signature(entry)
    new: set[str] = set()
    for place in sorted(changes.repositories):
        folder = commits.git_folder(changes.tree, changes.under, place)
        if folder and (refs := commits.new_tips(changes.tree, folder, known)):
            name = f"commits-{len(kept.commits) + 1}.git" if place else "commits.git"
            is_theirs = sync.origin and os.path.isdir(sync.origin) and Tree(Path(sync.origin)).exists(f"{place}.git")
            original = Path(sync.origin or "", place) if is_theirs else None
            commits.write_repository(changes.tree, folder, refs, kept.folder(name), original)
            kept.commits[place] = name
            new.update(refs.values())
    kept.save()
    sync.held |= signatures
    sync.commits += new
