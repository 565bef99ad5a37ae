"""The steps that steer the scripted model: `SCRIPT [steps]` in a task's description, one step a round."""

import json
from collections.abc import Mapping
from typing import Any

Step = Mapping[str, Any]

SCRIPT_MARKER = "SCRIPT "


def script(*steps: Step, title: str = "Follow the script.") -> str:
    """Build a task description that makes the scripted model perform `steps` and then answer "done".

    Args:
        *steps: The steps, one for each model call.
        title: The first line of the description.

    Returns:
        The task description.
    """
    return f"{title}\n{SCRIPT_MARKER}{json.dumps(steps)}"


def write(path: str, content: str) -> Step:
    """Build a step that writes a file.

    Args:
        path: The file's path, relative to the workspace.
        content: The text to write.

    Returns:
        The step.
    """
    return {"tool": "write_file", "args": {"path": path, "content": content}}


def shell(command: str) -> Step:
    """Build a step that runs a command.

    Args:
        command: The command to run in `sh`.

    Returns:
        The step.
    """
    return {"tool": "run_command", "args": {"cmd": ["sh", "-c", command]}}


def commit(message: str) -> Step:
    """Build a step that commits to the server's own repository.

    Args:
        message: The commit message.

    Returns:
        The step.
    """
    arguments = {"commit_message": message, "skip_tests": True, "skip_advisory_review": True}
    return {"tool": "commit_reviewed", "args": arguments}


def say(text: str, *, after: float = 0) -> Step:
    """Build a step that ends the task with an answer.

    Args:
        text: The answer.
        after: Seconds to wait before answering.

    Returns:
        The step.
    """
    return {"say": text, "sleep": after}


def fail(status: int, code: str = "error", message: str = "The script says so.") -> Step:
    """Build a step that answers with a provider error, including on every retry.

    Args:
        status: The HTTP status.
        code: The error code in the response body.
        message: The error message in the response body.

    Returns:
        The step.
    """
    return {"status": status, "error": {"code": code, "message": message}}


def echo() -> Step:
    """Return a step that ends the task with the last tool's output as the answer."""
    return {"echo": True}
