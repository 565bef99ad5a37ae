import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A comment gives the error code that mypy must report on its line.
PROGRAM = """\
from pathlib import Path
from typing import assert_type

from orchestrator import Options, RunOptions

options = Options(memory="2g", disk=1 << 30, ttl="8h", home="~/state", allow_host=["pypi"], set={"A": 1}, env=["B"])
RunOptions(repo="clone", out=Path("run"), mode="shared", timeout="5m", price={"model": "1/2"}, ca_file="ca.pem")
assert_type(options.limits.ttl, float | None)
assert_type(options.state.home, Path)
assert_type(options.replace(pids=99).network.allow_host, tuple[str, ...])
Options(memroy="2g")  # call-arg
Options(lanes=2)  # call-arg
options.memroy  # attr-defined
"""
# pydantic's plugin checks only the names of arguments, and gives an inherited field the type of its argument.
WITHOUT_PLUGIN = """\
assert_type(options.memory, int)
Options(memory=[2])  # arg-type
Options(egress="ajar")  # arg-type
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugins", "program"), [("", PROGRAM + WITHOUT_PLUGIN), ("pydantic.mypy", PROGRAM)], ids=["plain", "plugin"]
)
def test_mypy_checks_option_arguments_and_attributes(tmp_path, plugins, program):
    (tmp_path / "program.py").write_text(program)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nfollow_imports = silent\nplugins = {plugins}\n")
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "program.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    reported = re.findall(r"^program\.py:(\d+): error: .*\[([\w-]+)\]$", result.stdout, re.M)
    lines = enumerate(program.splitlines(), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert reported == expected, result.stdout + result.stderr
