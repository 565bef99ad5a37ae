"""What an agent is asked to do, and how the result is judged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.image.dockerfile import Dockerfile, ImageSource


@dataclass(frozen=True, slots=True)
class Task:
    """An instruction for an agent, and the rule that scores the result.

    In a task from `load_tasks`, every path is absolute and exists.

    Attributes:
        id: A unique identifier. It may be any text, so never use it as a path.
        description: The instruction for the agent.
        workspace: The directory of which the agent gets a copy.
        setup: A bash command that runs in the workspace before the agent starts.
        check: A bash command that scores the result. Exit status 0 is a pass.
        check_files: Files and directories that only the check sees.
        timeout: The agent's timeout in seconds. None uses the run's timeout.
        tags: Labels for selecting tasks and grouping scores.
        editable: Paths or patterns of the test runner's files in the workspace that the agent may change.
        solution: A bash command that solves the task, for the oracle agent.
        image: The name of the image to work in, or the directory of its Dockerfile.
        folder: A Harbor task directory, which defines the rest of the task.
        variables: The values of `${NAME}` references in the files of `folder`.
        expected: For a task without a `check`, the final answer that passes.
        attachments: Files that are copied to the top of the workspace.
        server: Fields that are passed to the server with the task.
    """

    id: str
    description: str
    workspace: Path | None = None
    setup: str = ""
    check: str = ""
    check_files: tuple[Path, ...] = ()
    timeout: float | None = None
    tags: tuple[str, ...] = ()
    editable: tuple[str, ...] = ()
    solution: str = ""
    image: str | Path | None = None
    folder: Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    expected: str = ""
    attachments: tuple[Path, ...] = ()
    server: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def is_checked(self) -> bool:
        """Whether the task has a check, a Harbor verifier or an expected answer."""
        return bool(self.check or self.folder or self.expected)

    @property
    def is_scored_on_its_answer(self) -> bool:
        """Whether the score comes from comparing the final answer with `expected`."""
        return bool(self.expected) and not (self.check or self.folder)

    @property
    def instruction(self) -> str:
        """The text that the agent receives: `description`, followed by the names of any attachments."""
        names = ", ".join(path.name for path in self.attachments)
        return self.description + (names and f"\n\nAttached, in the working folder: {names}")

    @property
    def own_image(self) -> ImageSource | None:
        return Dockerfile(self.image) if isinstance(self.image, Path) else self.image

    def place_of(self, check_file: Path) -> str:
        """Where in the workspace the check finds this file: its own place if it lies inside, else at the top."""
        top = f"{self.workspace}/"
        return str(check_file).removeprefix(top) if str(check_file).startswith(top) else check_file.name
