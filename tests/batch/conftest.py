import json
import subprocess
import sys

import pytest

from orchestrator.batch.options import RunOptions
from orchestrator.batch.records import read_attempts
from orchestrator.batch.run import run
from orchestrator.waiting import poll
from tests.support.files import evidence_path


class Bench:
    """A task file, a run folder, and the ways to run the one into the other."""

    def __init__(self, root, clone, settings):
        self.root, self.clone, self.settings = root, clone, settings
        self.file, self.out = root / "tasks.jsonl", root / "run"
        self.events = []
        self.processes = []

    def write(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(content)

    def tasks(self, *tasks):
        self.file.write_text("".join(json.dumps(task) + "\n" for task in tasks))

    def options(self, **given):
        usual = {"repo": self.clone, "settings": self.settings, "out": self.out, "lanes": 1, "quiet": True}
        return RunOptions(**usual | given)

    def run(self, **given):
        return run(self.file, self.options(**given), self.events.append)

    def spawn(self, *flags):
        command = ["run", self.file, "--repo", self.clone, "--settings", self.settings, "--out", self.out, *flags]
        program = [sys.executable, "-c", "from orchestrator.cli.main import main; main()"]
        self.processes.append(subprocess.Popen([*program, *command], stdout=subprocess.PIPE, text=True))
        return self.processes[-1]

    def until(self, condition):
        assert poll(lambda: condition() or None, 240)

    @property
    def attempts(self):
        return list(read_attempts(self.out))

    @property
    def outcomes(self):
        return [(attempt.id, attempt.outcome) for attempt in self.attempts]

    def evidence(self, kind, index=-1):
        return evidence_path(self.out, self.attempts[index], kind).read_text()


@pytest.fixture
def bench(tmp_path, reference, settings_file, options):
    bench = Bench(tmp_path, reference, settings_file)
    yield bench
    for process in bench.processes:
        process.kill()
        process.wait()
        process.stdout.close()
