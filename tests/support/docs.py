"""Finds and runs the examples in the manual's pages.

A block is left out if the line before it is a comment such as `<!-- not run: needs a Mac -->`.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
INDENTED = "indented"

_FENCE = re.compile(r"( *)(`{3,}|~{3,}) *(\S*)")
_EXCUSE = re.compile(r" *<!-- not run: \S.* -->")
_COMMAND = re.compile(r"^ *(\$ |(orchestrator|python3?|pip|pytest|docker|dask|git|sudo|export) |scripts/)", re.M)
_INTERPRETERS = {"sh": ["bash", "-euxo", "pipefail"], "python": [sys.executable]}


@dataclass(frozen=True)
class Block:
    line: int
    heading: str
    language: str
    code: str
    excused: bool

    @property
    def needs_a_test(self):
        """Only output and diagrams, which are marked `text`, need none."""
        return not self.excused and (self.language != "text" or bool(_COMMAND.search(self.code)))


def blocks_in(markdown):
    """Every code block. Of an indented one, which no test can run, only the first line is kept."""
    found, heading, excused, after_gap = [], "", False, True
    lines = enumerate(markdown.splitlines(), 1)
    for number, line in lines:
        if fence := _FENCE.match(line):
            indent, marks, language = fence.groups()
            code = ""
            for _, inner in lines:
                if inner.strip() == marks:
                    break
                code += inner.removeprefix(indent) + "\n"
            found.append(Block(number, heading, language, code, excused))
        elif after_gap and line.strip() and line.startswith(("    ", "\t")):
            found.append(Block(number, heading, INDENTED, line, excused))
        elif line.startswith("#"):
            heading = line.lstrip("# ")
        if line.strip():
            excused = bool(_EXCUSE.fullmatch(line))
        after_gap = not line.strip() or excused or bool(fence) or line.startswith("#")
    return found


def examples(page):
    """The blocks of a page that a test has to run. The page is named from the top of the project."""
    return [block for block in blocks_in((ROOT / page).read_text()) if block.needs_a_test]


@contextlib.contextmanager
def running(code, cwd, language="sh", env=None, **streams):
    """Run a script with our own `orchestrator` on PATH. At the end, kill it and what it left in the background."""
    env = {**os.environ, **(env or {})}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        # A file and not `-c`, because multiprocessing imports the main script again.
        script = Path(folder, "example")
        script.write_text(code)
        command = [*_INTERPRETERS[language], script]
        process = subprocess.Popen(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, start_new_session=True, **streams
        )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_script(code, cwd, language="sh", env=None, timeout=240):
    """Run a script to its end, and return what it prints. The test fails at the first command that does."""
    assert code, "there is nothing to run"
    # Files and not pipes, which a process in the background would hold open.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        with (
            running(code, cwd, language, env, stdout=out, stderr=err) as process,
            contextlib.suppress(subprocess.TimeoutExpired),
        ):
            process.wait(timeout)
        out.seek(0)
        err.seek(0)
        printed = out.read()
        assert process.returncode == 0, f"exit {process.returncode}\n{printed[-2000:]}\n{err.read()[-3000:]}"
    return printed
