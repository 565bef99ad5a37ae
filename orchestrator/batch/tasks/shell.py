"""Tells, without running it, whether a task's command is one that bash can run."""

import ast
import re
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from orchestrator.batch.tasks.task import Task
from orchestrator.errors import InfrastructureError, InputError
from orchestrator.text import one_line

# Runs `PARSE` in bash with these bytes as its input, and returns its output.
Bash = Callable[[bytes], str]
# Commands and answers each end in a NUL. After `set -n` a shell only reads, so no command can undo it.
# A subshell costs a third of a new bash. The options that a command sets as it runs can change how it parses.
PARSE = r"""
while IFS= read -rd '' text; do
    (
        case $text in *extglob*) shopt -s extglob ;; esac
        eval "set -n
$text"
    ) 2>&1 </dev/null
    printf '\0'
done
"""
_SHOWN = 20
_KEYWORDS = "if|then|elif|else|fi|case|esac|for|select|while|until|do|done|in|function|coproc|time"
# Plain words, in a pipeline or list. Most commands are, and need no process to be judged.
# Atomic groups, since before Python 3.11.5 a possessive repeat of a group can match what it should not.
_WORD = r"""(?>(?:[\w./:=,@%+*-]|'[^']*'|"[^"$`\\]*")+)"""
_COMMAND = rf"(?!(?:{_KEYWORDS})\b){_WORD}(?>(?: +{_WORD})*)"
_SIMPLE = re.compile(rf"{_COMMAND}(?>(?: *(?:&&|\|\|?|;) *{_COMMAND})*)")
_COMMENTS = re.compile(r"(?>(?:\s+|#.*)*)")
_PYTHON_START = re.compile(r"(?:import|assert|raise) +[^\s-]|from +[\w.]+ +import\b|(?:def|class) +\w+ *[(:]")
_PYTHON_ONLY = (ast.Import, ast.ImportFrom, ast.Assert, ast.Raise, ast.FunctionDef, ast.ClassDef)
_AS_PYTHON = "is Python, not a shell command; put it in a file and run that, or use python -c '...'"


def faults_in(tasks: Sequence[Task], bash: Bash | None) -> Iterator[tuple[Task, str]]:
    """Each fault of a task's commands. Without `bash`, syntax errors are not found."""
    faults = _faults((command for task in tasks for command in (task.setup, task.check, task.solution)), bash)
    for task in tasks:
        for name, command in ("setup", task.setup), ("check", task.check), ("solution", task.solution):
            if command in faults:
                yield task, f"'{name}' {faults[command]}"
        if task.check and task.check not in faults and _COMMENTS.fullmatch(task.check):
            yield task, "'check' holds no command, so it would always pass"


def refuse_faults(tasks: Sequence[Task], bash: Bash | None) -> None:
    if lines := [f"task {one_line(task.id, 80)}: {fault}" for task, fault in faults_in(tasks, bash)]:
        more = [f"and {len(lines) - _SHOWN:,} more"] if len(lines) > _SHOWN else []
        raise InputError("\n  ".join(["some commands cannot be run", *lines[:_SHOWN], *more]))


def _faults(commands: Iterable[str], bash: Bash | None) -> dict[str, str]:
    found = {command: _pasted(command) for command in set(commands) if command}
    if bash and (unsure := [text for text, fault in found.items() if not (fault or _SIMPLE.fullmatch(text))]):
        *answers, _ = bash("".join(f"{text}\0" for text in unsure).encode()).split("\0")
        if len(answers) != len(unsure):
            raise InfrastructureError("bash ended before it had read the tasks' commands")
        found |= {text: _syntax_error(answer) for text, answer in zip(unsure, answers, strict=True)}
    return {command: fault for command, fault in found.items() if fault}


@cache
def host_bash() -> Bash | None:
    """None if this host has none that knows today's syntax. That of macOS refuses `|&` and `&>>`."""
    if not (program := shutil.which("bash")):
        return None

    def run(script: str, given: bytes = b"") -> str:
        # With no variable of the caller's, it reads no BASH_ENV and speaks English.
        done = subprocess.run([program, "--norc", "-c", script], input=given, capture_output=True, env={}, cwd="/")
        return done.stdout.decode(errors="replace")

    return (lambda given: run(PARSE, given)) if run("((BASH_VERSINFO >= 5)) && printf new") == "new" else None


def _syntax_error(answer: str) -> str:
    """By its words, since bash exits 0 after some errors in `[[ ]]`."""
    for line in answer.splitlines():
        if (match := re.search(r"line \d+: (.*)", line)) and not match[1].startswith("warning:"):
            return f"does not parse in bash: {one_line(match[1], 120)}"
    return ""


def _pasted(command: str) -> str:
    """Text of another kind, which bash may well parse. It would then fail or pass whatever the agent did."""
    code = command[match.end() :] if (match := _COMMENTS.match(command)) else command
    if (program := re.match(r"#!.*?\b(python|node|perl|ruby|php|Rscript)", command)) and code:
        return f"is a script for {program[1]}, but runs in bash; put it in a file and run that"
    if code.startswith("```"):
        return "is in a Markdown fence; leave out the lines with ```"
    if code.startswith(("$ ", ">>> ")):
        return f"starts with the prompt {code.split()[0]}; give only a shell command"
    if re.match(r"""\[(["']|\s+(["'])[^"']*\2,\s*["'])""", code):
        return "is a list; give one shell command"
    return _AS_PYTHON if _PYTHON_START.match(code) or _is_python(code) else ""


def _is_python(code: str) -> bool:
    # `python <<END`, with the lines below it, is valid Python too.
    if "<<" in code or not re.search(r"\b(import|assert|raise|def|class)\b|^\w+ = |^\w[\w.]*\(", code, re.MULTILINE):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return any(isinstance(node, _PYTHON_ONLY) for node in body) or bool(re.match(r"\w+ = |\w[\w.]*\([^)]", code))
