"""Runs git and pip in the server's own clone and in workspaces."""

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .files import REPO_DIRECTORY

LOCK_FILE = "requirements-runtime.lock"


def run_git(*arguments: str, cwd: Path = REPO_DIRECTORY) -> str:
    """Run git with `arguments` and return its stdout, or "" if it exits with a nonzero status."""
    process = subprocess.run(["git", *arguments], cwd=cwd, capture_output=True, text=True, errors="replace")
    return process.stdout.strip() if process.returncode == 0 else ""


def get_head_commit() -> str:
    return run_git("rev-parse", "HEAD")


def find_checkout_error() -> str:
    """Return the reason why Ouroboros v7 would reject this checkout, or "" if there is none."""
    git_directory = REPO_DIRECTORY / ".git"
    if git_directory.is_symlink() or not git_directory.is_dir():
        return ".git is not a local Git directory"
    overrides = [name for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE") if name in os.environ]
    if overrides:
        return f"Git repository overrides are set ({', '.join(overrides)})"
    return ""


def is_dirty() -> bool:
    return bool(run_git("status", "--porcelain"))


def read_version() -> str:
    return (REPO_DIRECTORY / "VERSION").read_text().strip()


def is_work_tree_root(directory: Path) -> bool:
    return directory.is_dir() and run_git("rev-parse", "--show-toplevel", cwd=directory) == str(directory)


def diff_uncommitted_changes(workspace: Path) -> bytes:
    """Return a patch of `workspace` against HEAD, including untracked files, without modifying its git index."""
    with tempfile.TemporaryDirectory() as index_directory:
        return subprocess.run(
            ["sh", "-c", "git read-tree HEAD; git add -A && git diff --cached --binary"],
            cwd=workspace,
            env={**os.environ, "GIT_INDEX_FILE": f"{index_directory}/index"},
            capture_output=True,
        ).stdout


def install_dependencies() -> bool:
    if not (REPO_DIRECTORY / LOCK_FILE).exists():
        return True
    command = [sys.executable, "-m", "pip", "install", "-q", "-r", LOCK_FILE]
    try:
        subprocess.run(command, cwd=REPO_DIRECTORY, timeout=120, check=True)
    except subprocess.SubprocessError as error:
        logging.error("dependency sync failed: %s", error)
        return False
    return True
