"""What a caller names for a server. The files are read anew at each call."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.errors import DataRootError, InputError, SourceError
from orchestrator.image.build import Image, Layout, build_image
from orchestrator.image.clone.revision import current_commit
from orchestrator.options.fields import checked_path
from orchestrator.ouroboros.boot import guards
from orchestrator.ouroboros.options import LaunchOptions, Options
from orchestrator.ouroboros.policy.plan import Plan
from orchestrator.sandbox.data_root import refuse_overlap
from orchestrator.snapshots.snapshot import Snapshot, is_snapshot

LAYOUT = Layout(("requirements-runtime.lock", "requirements.txt"), "ouroboros", "Ouroboros", "ouroboros@localhost")


def named_path(argument: str, path: Path | str) -> Path:
    try:
        return Path(checked_path(path))
    except ValueError as error:
        raise InputError(f"bad {argument}: {error}") from None


def require_server(clone: Path, *, has_server: bool) -> None:
    if not has_server:
        raise SourceError(f"{clone} has no server.py, so it is not an Ouroboros clone")


@dataclass(frozen=True)
class Inputs:
    source: Path | Snapshot
    settings: Path | None
    options: Options
    authoritative: bool = False
    expected_sha256: str = ""

    @classmethod
    def of(cls, options: LaunchOptions, *, authoritative: bool = False) -> Self:
        return cls(clone_or_snapshot(options.find_clone(), options), options.paths.settings, options, authoritative)

    @property
    def snapshot(self) -> Snapshot | None:
        return self.source if isinstance(self.source, Snapshot) else None

    @property
    def folder(self) -> Path:
        return self.source.path if isinstance(self.source, Snapshot) else self.source

    @property
    def settings_file(self) -> Path | None:
        return self.settings or self.options.policy.from_live

    def plan(self) -> Plan:
        policy = self.options.policy
        return policy.plan(self.settings, authoritative=self.authoritative, expected_sha256=self.expected_sha256)

    def build_image(self, plan: Plan | None) -> Image:
        if isinstance(self.source, Snapshot):
            return self.source.image(self.options, LAYOUT)
        if (self.source / ".git").exists():
            require_server(self.source, has_server=(self.source / "server.py").is_file())
        untracked = self.options.code.untracked
        return build_image(self.source, self.options, layout=LAYOUT, untracked=untracked, withheld=self._keyed(plan))

    def commit(self, plan: Plan) -> str:
        """The commit that an image of the clone would have now."""
        return current_commit(self.folder, self.options.code.untracked, self._keyed(plan))

    def off_limits(self, plan: Plan | None = None) -> dict[str, Path]:
        """What neither a data root nor a workspace may overlap."""
        paths = {"the snapshot" if self.snapshot else "the clone": self.folder, **guards.live_folders()}
        if keyed := self._keyed(plan):
            paths["the settings file with its keys"] = keyed[0]
        return {what: path.resolve() for what, path in paths.items()}

    def file_to_mask(self, data_root: Path | None) -> str | None:
        """Check the data root's place, and return the name of the settings file in it."""
        if data_root is None:
            return None
        if (root := data_root.resolve()).is_file():
            raise DataRootError(f"the data root {root} is a file, not a folder")
        live = self.options.policy.from_live
        refuse_overlap(root, self.off_limits() | ({"the live settings file": live} if live else {}))
        return guards.file_to_mask(root, self.settings) if self.settings else None

    def _keyed(self, plan: Plan | None) -> tuple[Path, ...]:
        return (self.settings_file.resolve(),) if self.settings_file and plan and plan.keyed_file else ()


def clone_or_snapshot(path: Path, options: Options) -> Path | Snapshot:
    return Snapshot.open(path, options) if is_snapshot(path) else path
