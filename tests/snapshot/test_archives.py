"""Files that `export` did not write."""

import hashlib
import io
import json
import os
import tarfile
import uuid

import pytest

from orchestrator.demo import commit_all, reference_clone
from orchestrator.errors import InputError
from orchestrator.files.git import git_lines
from orchestrator.image.clone.source import open_source
from orchestrator.snapshots.snapshot import Snapshot

MANIFEST = {"format": 1, "id": "0" * 16, "name": "x", "created": "2025-01-01T00:00:00Z"}
MANIFEST |= {"head": "", "clone_head": "", "commit": ""}


def member(name, kind=tarfile.REGTYPE, content=b"", **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, len(content)
    for key, value in fields.items():
        setattr(info, key, value)
    return info, io.BytesIO(content)


def archive(path, members, **changes):
    with tarfile.open(path, "w:gz") as tar:
        for each in [member("snapshot.json", content=json.dumps(MANIFEST | changes).encode()), *members]:
            tar.addfile(*each)
    return path


def refused(file, options, cause):
    with pytest.raises(InputError, match=cause):
        Snapshot.import_file(file, options=options)
    assert [name for name in os.listdir(options.home / "snapshots") if not name.endswith(".lock")] == []


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (lambda out: [member("data/../../../../escaped")], "no place"),
        (lambda out: [member(f"{out}/escaped")], "no place"),
        (lambda out: [member("data/l", tarfile.SYMTYPE, linkname=out), member("data/l/escaped")], "no place"),
        (lambda out: [member("data/l", tarfile.SYMTYPE, linkname=f"{out}/escaped"), member("data/l")], "exists"),
        (lambda out: [member("data/l", tarfile.LNKTYPE, linkname="snapshot.json")], "not a file"),
        (lambda out: [member("data/pipe", tarfile.FIFOTYPE)], "not a file"),
        (lambda out: [member("source/config")], "no place"),
        (lambda out: [member(f"source/pack-{'0' * 40}.idx")], "no place"),
        (lambda out: [member("data/a", pax_headers={"comment": "x" * 200_000})], "too long"),
        (lambda out: [member("data/a", pax_headers={"size": str(1 << 40)})], "over the limit"),
        (lambda out: [member("data" + "/d" * n, tarfile.DIRTYPE) for n in range(1, 140)], "levels"),
    ],
)
def test_a_member_that_does_not_belong_is_refused(members, cause, tmp_path, options):
    refused(archive(tmp_path / "a.tgz", members(str(tmp_path))), options, cause)
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 3}, "has format 3"),
        ({"name": "../x"}, "damaged"),
        ({"commit": "--help"}, "damaged"),
        ({"head": "1" * 40}, "not at the commit"),
        ({"commit": "1" * 40}, "code .* is damaged"),
    ],
)
def test_a_wrong_manifest_is_refused(changes, cause, tmp_path, options):
    refused(archive(tmp_path / "a.tgz", [], **changes), options, cause)


@pytest.mark.parametrize("damage", [lambda whole: b"", lambda whole: b"text", lambda whole: whole[:-4]])
def test_a_damaged_file_is_refused(damage, tmp_path, options):
    file = archive(tmp_path / "a.tgz", [member("data/a", content=b"a" * 50_000)])
    file.write_bytes(damage(file.read_bytes()))
    refused(file, options, "cannot read")


def test_special_mode_bits_are_dropped(tmp_path, options):
    file = archive(tmp_path / "a.tgz", [member("data/tool", mode=0o6777)])
    assert (Snapshot.import_file(file, options=options).path / "data/tool").stat().st_mode & 0o7777 == 0o775


def test_a_folder_whose_index_does_not_match_its_pack_builds_no_image(tmp_path, options):
    clone = reference_clone(tmp_path / "clone")
    (clone / "unique").write_text(uuid.uuid4().hex)
    with open_source(commit_all(clone, "Differ from every other clone")) as source:
        source.write_objects(tmp_path, source.commit)
    (folder := tmp_path / "snapshot").mkdir()
    (tmp_path / "objects/pack").rename(folder / "source")
    (folder / "snapshot.json").write_text(json.dumps(MANIFEST | {"commit": source.commit, "clone_head": source.commit}))
    (index,) = folder.glob("source/*.idx")
    other = git_lines(clone, "rev-parse", "HEAD:unique")[0]
    forged = index.read_bytes()[:-20].replace(
        bytes.fromhex(other), bytes.fromhex(other[:-2] + f"{int(other[-2:], 16) ^ 1:02x}")
    )
    index.unlink()
    index.write_bytes(forged + hashlib.sha1(forged).digest())

    with pytest.raises(InputError, match=r"code .* is damaged"):
        Snapshot.open(folder, options).image(options)
