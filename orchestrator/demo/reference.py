"""Git repositories for the demo and tests, the reference server's among them."""

import shutil
from pathlib import Path

from orchestrator.files.git import NO_USER_CONFIG, git
from orchestrator.image.assets import ASSETS


def reference_clone(dest: Path) -> Path:
    """Create a git clone of the reference server. Its commit id is the same every time.

    Args:
        dest: The directory to create.

    Returns:
        `dest`.
    """
    ignore = shutil.ignore_patterns("__pycache__", ".*_cache")
    shutil.copytree(ASSETS / "reference", dest, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True)
    return commit_all(dest, "Reference server")


def commit_all(folder: Path, message: str) -> Path:
    """Commit every file in a directory, after `git init` if necessary.

    Args:
        folder: A trusted directory. Git runs in it on the host.
        message: The commit message.

    Returns:
        `folder`.
    """
    for command in ["init", "--initial-branch=ouroboros"], ["add", "-A"], ["commit", "-m", message]:
        git(folder, "-c", "core.excludesFile=", *command, env=NO_USER_CONFIG)
    return folder
