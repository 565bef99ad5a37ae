"""Runs every block of the tutorial in one shell, in order, and compares the output with what the page shows."""

import json
import re
import shlex

from tests.support.docs import ROOT, blocks_in, run_script

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
BLOCKS = [block for block in blocks_in(TUTORIAL) if not block.excused]
WAIT_FOR_MODEL = "until [ -s settings.json ]; do kill -0 $!; sleep 0.1; done"


def build_shell_script():
    """Return the reader's commands, with one that writes each file that the page says to save."""
    file_names = iter(re.findall(r"Save this as `(.+?)`", TUTORIAL))
    commands = []
    for block in BLOCKS:
        code = block.code.strip()
        if block.language == "text":
            assert not block.needs_a_test, f"the output block at line {block.line} contains a command"
        elif block.language != "sh":
            commands.append(f"printf %s {shlex.quote(block.code)} > {next(file_names)}")
        elif code.endswith("&"):
            commands += [code, WAIT_FOR_MODEL]
        elif code.startswith("orchestrator run"):
            commands.append(f'{code} || echo "run exited with status $?"')
        else:
            commands.append(code)
    return "\n".join(commands)


def strip_indentation(text):
    return "\n".join(line.strip() for line in text.splitlines())


def test_tutorial_produces_the_documented_results(tmp_path, options):
    output = run_script(build_shell_script(), tmp_path)

    expected_outputs = [block.code for block in BLOCKS if block.language == "text"]
    assert expected_outputs
    for expected_output in expected_outputs:
        assert strip_indentation(expected_output) in strip_indentation(output)
    assert "run exited with status 1" in output

    run_directory = tmp_path / "runs/first"
    attempts = map(json.loads, (run_directory / "results.jsonl").read_text().splitlines())
    outcomes = {attempt["id"]: attempt["outcome"] for attempt in attempts}
    assert outcomes == {"greeting": "passed", "capital": "passed", "farewell": "failed"}
    assert {"report.html", "manifest.json"} <= {path.name for path in run_directory.iterdir()}
    assert json.loads(run_script("orchestrator ls --json", tmp_path)) == []
