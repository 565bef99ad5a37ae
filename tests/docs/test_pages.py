"""The manual's links lead somewhere, it names every option, and no example escapes the parser that finds them."""

import re

import pytest

from orchestrator import RunOptions
from orchestrator.cli.commands.sandboxes import UpOptions
from tests.support.docs import INDENTED, PAGES, ROOT, blocks_in, run_script


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = ROOT / name
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_option_is_documented():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("configuration.md", "batch.md", "farms.md"))
    names = {*UpOptions.model_fields, *RunOptions.model_fields}
    assert [name for name in names if f"`{name}`" not in text and f"--{name.replace('_', '-')}" not in text] == []


def test_the_tests_that_the_security_page_names_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/security.md").read_text()))
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert named
    assert named - set(re.findall(r"^def (test_\w+)", sources, re.M)) == set()


@pytest.mark.parametrize(
    ("markdown", "languages"),
    [
        ("```sh\nls\n```", ["sh"]),
        ("```\nls\n```\n~~~python\npass\n~~~", ["", "python"]),
        ("- Item\n\n  ```sh\n  ls\n  ```", ["sh"]),
        ("Run:\n\n    ls\n    pwd", [INDENTED]),
        ("- Item\n  - An inner item that\n    goes on", []),
        ("```text\nError: no engine\n\n    try: again\n```", []),
        ("```text\norchestrator ls\n```", ["text"]),
        ("<!-- not run: needs a Mac -->\n```sh\nls\n```\n```sh\npwd\n```", ["sh"]),
        ("<!-- not run: -->\n```sh\nls\n```", ["sh"]),
    ],
)
def test_which_blocks_need_a_test(markdown, languages):
    assert [block.language for block in blocks_in(markdown) if block.needs_a_test] == languages


def test_a_failing_example_fails(tmp_path):
    with pytest.raises(AssertionError, match="absent"):
        run_script("cat absent | cat\ntrue", tmp_path)
