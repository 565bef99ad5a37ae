import io
import shutil
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.image.task.builders import MAX_LOG_BYTES, BuildLog
from orchestrator.image.task.context import BuildContext, IgnoreRules, base_images


@pytest.mark.parametrize(
    ("rules", "ignored", "kept"),
    [
        ("*.log", "a.log a.log/b", "d/a.log A.LOG"),
        ("**/*.log", "a.log d/e/a.log d/a.log/b", "a.logs"),
        ("**.log", "a.log d/a.log", "log"),
        ("/d/\n# e", "d d/a", "e x/d dd"),
        ("d/**", "d/a d/a/b", "d"),
        ("a/**/z", "a/z a/b/c/z", "a/b z"),
        ("*\n!d/keep\nd/keep/not", "a d/a d/keep/not", "d/keep d/keep/a"),
        ("[^a]?\n\\*", "bb *", "ab b"),
        (".", "", "a"),
    ],
)
def test_dockerignore(rules, ignored, kept):
    assert list(filter(IgnoreRules(rules).ignores, [*ignored.split(), *kept.split()])) == ignored.split()


def paths(*names):
    return st.lists(st.sampled_from(names), min_size=1, max_size=4).map("/".join)


@given(st.lists(st.tuples(st.sampled_from(["", "!"]), paths("a", "b", "*", "**")).map("".join)), paths("a", "b"))
def test_no_folder_with_a_kept_file_is_passed_over(lines, folder):
    rules = IgnoreRules("\n".join(lines))
    if rules.ignores(folder) and not rules.may_keep_below(folder):
        assert all(rules.ignores(f"{folder}/{rest}") for rest in ("a", "b", "a/b", "b/b/a"))


def test_only_what_a_build_gets_is_content(tmp_path):
    one, other = tmp_path / "one", tmp_path / "other"
    (one / "d").mkdir(parents=True)
    for name, text in {"Dockerfile": "", ".dockerignore": "\ufeff*\r\n!d/kept\r\n", "d/kept": "", "d/not": ""}.items():
        (one / name).write_text(text)
    shutil.copytree(one, other)
    (other / "d/not").write_text("changed")
    (other / "d/kept").chmod(0o664)
    context = BuildContext(one, "Dockerfile")
    digests = [BuildContext(other, "Dockerfile").digest()]
    assert digests == [context.digest()]
    for change in lambda path: path.chmod(0o755), lambda path: path.write_text("x"):
        change(other / "d/kept")
        digests.append(BuildContext(other, "Dockerfile").digest())
    assert len(set(digests)) == 3

    context.write(stream := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(stream.getvalue())) as tar:
        assert sorted(tar.getnames()) == [".dockerignore", "Dockerfile", "d/kept"]
    (copy := tmp_path / "copy").mkdir()
    context.copy_to(copy)
    assert BuildContext(copy, "Dockerfile").digest() == context.digest()


def test_base_images():
    text = """
ARG VERSION=1 OTHER
FROM unused AS spare
from --platform=linux/arm64 \\
  # a comment
  tools:${VERSION} as Tools
RUN python3 - <<'PY'
from os import path
PY
FROM scratch AS empty
FROM ${OTHER:-base}:$VERSION
COPY --from=tools /a /a
COPY --from=uv:1 /uv /uv
COPY --from=$UNKNOWN /b /b
"""
    assert base_images(text, {"VERSION": "2"}) == [("base:2", ""), ("tools:2", "linux/arm64"), ("uv:1", "")]
    assert base_images(text, {}, "tools") == [("tools:1", "linux/arm64")]
    assert base_images(text, {}, "empty") == []


def test_a_log_is_bounded_and_safe_to_show():
    log = BuildLog()
    for chunk in [b"first \x1b[91mhttps://me:secret@host \x1b]0;\n", *[b"x" * 100_000] * 30, b"last"]:
        log.add(chunk)
    assert log.text.startswith("first https://host \\x1b]0;\n")
    assert log.text.endswith("last")
    assert "bytes are left out" in log.text
    assert len(log.text) < MAX_LOG_BYTES + 100
