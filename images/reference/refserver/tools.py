"""The agent's tools. Their names and arguments are Ouroboros', so one script drives both servers."""

import subprocess
from collections.abc import Callable
from pathlib import Path

from .files import REPO_DIRECTORY, Json

COMMAND_TIMEOUT = 600
MAX_OUTPUT_BYTES = 100_000


def write_file(working_directory: Path, arguments: Json) -> str:
    target = working_directory / arguments["path"]
    target.parent.mkdir(parents=True, exist_ok=True)
    mode = "a" if arguments.get("mode") == "append" else "w"
    with target.open(mode, encoding="utf-8", newline="") as file:
        file.write(arguments["content"])
    return f"OK: wrote {arguments['path']}"


def run_command(working_directory: Path, arguments: Json) -> str:
    process = subprocess.run(
        arguments["cmd"],
        cwd=working_directory / arguments.get("cwd", ""),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=COMMAND_TIMEOUT,
    )
    output = process.stdout[:MAX_OUTPUT_BYTES].decode(errors="replace")
    return f"exit_code={process.returncode}\n{output}"


def commit_reviewed(working_directory: Path, arguments: Json) -> str:
    if working_directory != REPO_DIRECTORY:
        return "ERROR: edits to a workspace stay uncommitted"
    command = ["sh", "-c", 'git add -A && git commit -m "$0"', arguments["commit_message"]]
    return run_command(working_directory, {"cmd": command})


def _make_object_schema(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


_STRING_SCHEMA = {"type": "string"}
_TOOLS: dict[Callable[[Path, Json], str], Json] = {
    write_file: _make_object_schema(path=_STRING_SCHEMA, content=_STRING_SCHEMA),
    run_command: _make_object_schema(cmd={"type": "array", "items": _STRING_SCHEMA}),
    commit_reviewed: _make_object_schema(commit_message=_STRING_SCHEMA),
}
SCHEMAS = {tool.__name__: schema for tool, schema in _TOOLS.items()}


def call_tool(name: str, arguments: Json, working_directory: Path) -> str:
    """Run the tool `name` and return its output. An error is returned as output, so that the task continues."""
    tools_by_name = {tool.__name__: tool for tool in _TOOLS}
    try:
        return tools_by_name[name](working_directory, arguments)
    except (OSError, LookupError, TypeError, ValueError, subprocess.SubprocessError) as error:
        return f"ERROR: {error!r}"
