"""Tells a tool that the image lacks, or a check that is broken, from something that the agent failed to make. Pure."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import dropwhile

from orchestrator.batch.attempt.check.shell import Command, Script
from orchestrator.sandbox.commands import Completed

# The name under which bash runs a check, and so begins its messages with.
SHELL_NAME = "check"
# Any other module may be one that the agent was to write.
_TEST_TOOLS = """
    bats behave black coverage ctest flake8 hypothesis jest mocha mypy nose nose2 nosetests nox phpunit py.test
    pyflakes pylint pytest rspec ruff tox vitest
""".split()  # noqa: SIM905
LIBRARIES = """
    PIL aiohttp bs4 cv2 django fastapi flask httpx jinja2 jsonschema lxml matplotlib networkx numpy pandas pydantic
    requests scipy sklearn sqlalchemy sympy tensorflow torch yaml
""".split()  # noqa: SIM905
# After these, a name may stand for something in the workspace.
_ADDS_COMMANDS = re.compile(
    r"PATH\+?=|\sinstall\s|^\w+ ?\(\)\s*[{(]|(?:^|[;&|({]|\bthen|\bdo)\s*(?:source|\.|eval|function|alias|hash|ln)\s",
    re.MULTILINE,
)
_ASKS_FOR = re.compile(r"\b(?:command -[vV]|which|type(?: -\w+)?) +([\w.+-]+)")
_BEFORE_NAME = re.compile(r"\w+=.*|env|exec|nice|nohup|timeout|[\d.]+[smh]?", re.DOTALL)
_NAME = re.compile(r"(?:/(?:usr|s?bin|opt)/[\w./+-]*)?\w[\w.+-]*")
_PYTHON = re.compile(r"python[\d.]*")
_LACKS = "the image lacks "
_NO_COMMAND = re.compile(r"(\S+): (?:(?:line )?\d+: )?([\w.+-]+): (?:command )?not found")
_NOT_FOUND = re.compile(rf"{SHELL_NAME}: line \d{{1,9}}: (\S{{1,99}}): command not found")
_NO_PROGRAM = re.compile(r"make(?:\[\d+\])?: ([\w.+-]+): No such file or directory")
_NO_MODULE = re.compile(r"No module named '?(\w+)'?$", re.MULTILINE)
_PYTHON_SYNTAX = re.compile(r'File "([^"\n]+)", line \d+\n(?:.*\n){0,2}?E? *((?:Syntax|Indentation|Tab)Error: .*)')
_SHELL_SYNTAX = re.compile(
    r"^(\S+): (?:line )?\d+: ([Ss]yntax error.*|(?:\[\[|source|function): not found|Bad subst.*)", re.M
)
_RUNS_A_FILE = re.compile(r"(?:/[\w/]*/)?(?:ba|da)?sh|source|\.|-\w+")
_END = 8000


def probe(check: str) -> str:
    """Commands for `sh` that exit if the image lacks something that the check calls in any case."""
    tests = {"bash": "command -v bash"} | dict(_needs(check))
    return "".join(
        f"{test} >/dev/null 2>&1 || {{ echo {shlex.quote(_LACKS + name)} >&2; exit 127; }}\n"
        for name, test in tests.items()
    )


def _needs(check: str) -> Iterator[tuple[str, str]]:
    asked_for = set(_ASKS_FOR.findall(check))
    for command in Script(check).commands:
        words = list(dropwhile(_BEFORE_NAME.fullmatch, command.words))
        leaves = words[:1] == ["exit"] and words[1:] in ([], ["0"])
        if leaves or "".join(words[:1]).endswith("()") or _ADDS_COMMANDS.search(" ".join(command.words) + " "):
            return
        if (
            words
            and not (command.conditional or _only_asks(command))
            and _NAME.fullmatch(name := words[0])
            and name not in asked_for
        ):
            yield name, f"command -v {name}" if "/" not in name else f"test -e {name}"
            module = words[2] if _PYTHON.fullmatch(name) and words[1:2] == ["-m"] and words[2:] else ""
            if module in _TEST_TOOLS:
                code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
                yield f"the Python module {module}", f"{name} -c {shlex.quote(code)}"


def _only_asks(command: Command) -> bool:
    return command.decides_an_if and bool({"--version", "-V", "--help"} & set(command.words))


def not_found(done: Completed, check: str) -> str:
    """A command of the check's own text that bash says it did not find, and that the check has no way around."""
    commands = [] if _ADDS_COMMANDS.search(check) else Script(check).commands
    needed = {word for each in commands if not (each.optional or _only_asks(each)) for word in each.words[:1]}
    return next((name for name in _NOT_FOUND.findall(done.stderr) if name in needed), "")


def scripts_run(texts: Iterable[str]) -> set[str]:
    """The names of the files that these shell scripts run."""
    lines = (list(dropwhile(_BEFORE_NAME.fullmatch, each.words)) for text in texts for each in Script(text).commands)
    run = (next((word for word in words if not _RUNS_A_FILE.fullmatch(word)), "") for words in lines)
    return {word.strip("'\"").rpartition("/")[2] for word in run}


def broken(done: Completed, check_files: Collection[str]) -> str:
    """The error of a check's own code that does not parse. That is to be believed only if none of the agent's ran."""
    output = f"{done.stdout[-_END:]}\n{done.stderr[-_END:]}"
    for path, error in [*_PYTHON_SYNTAX.findall(output), *_SHELL_SYNTAX.findall(output)]:
        # With a traceback, the text was one that the running check had read.
        if path.rpartition("/")[2] in check_files or (path in ("<string>", "<stdin>") and "Traceback" not in output):
            return f"{path.rpartition('/')[2]}: {error}"
    return ""


def lacking(done: Completed, check: str, check_files: Mapping[str, str]) -> str:
    """What a failed check says that the image lacks. That is to be believed only if none of the agent's code ran.

    `check_files` has the text of each by its name.
    """
    if not done.exit_code or done.timed_out:
        return ""
    errors, own_text = done.stderr[-_END:], "\n".join([check, *check_files.values()])
    if done.exit_code == 127 and errors.startswith(_LACKS):
        return errors.removeprefix(_LACKS).strip()
    # With the file that the agent was to make, the check might have gone another way.
    if "No such file" in _NO_PROGRAM.sub("", errors):
        return ""
    optional = {word for command in Script(check).commands if command.optional for word in command.words}
    last_lines = errors.splitlines()[-3:]
    for line in last_lines:
        if (found := _NO_PROGRAM.fullmatch(line)) and found[1] in _TEST_TOOLS:
            return found[1]
        if (found := _NO_COMMAND.fullmatch(line)) and found[2] not in optional:
            is_own = found[1].rpartition("/")[2] in (SHELL_NAME, *check_files) and not _ADDS_COMMANDS.search(own_text)
            if found[2] in _TEST_TOOLS or (is_own and done.exit_code == 127 and line == last_lines[-1]):
                return found[2]
    for name in _NO_MODULE.findall("\n".join([done.stdout[-_END:], *last_lines])):
        is_imported = re.search(rf"(?:\bimport (?:\w+, ?)*|\bfrom |-m ){name}\b", own_text)
        if name not in optional and (name in _TEST_TOOLS or (name in LIBRARIES and is_imported)):
            return f"the Python module {name}"
    return ""
