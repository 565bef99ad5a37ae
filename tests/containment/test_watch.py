"""The launcher's reading of both cgroup versions, since a machine has only one."""

import runpy

import pytest

from orchestrator.image.assets import ASSETS

watch = runpy.run_path(str(ASSETS / "runtime" / "watch.py"))
WANTED = {"memory": 1 << 30, "cpus": 0.5, "pids": 64}
V1 = {
    "memory/memory.limit_in_bytes": "1073741824\n",
    "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
    "cpu/cpu.cfs_quota_us": "50000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "pids/pids.max": "64\n",
    "pids/pids.events": "max 3\n",
}
V2 = {
    "memory.max": "1073741824\n",
    "memory.events": "low 0\nhigh 0\nmax 71\noom 4\noom_kill 2\noom_group_kill 0\n",
    "cpu.max": "50000 100000\n",
    "pids.max": "64\n",
    "pids.events": "max 3\n",
}
OPEN_V1 = {"memory/memory.limit_in_bytes": "9223372036854771712", "cpu/cpu.cfs_quota_us": "-1", "pids/pids.max": "max"}
OPEN_V2 = {"memory.max": "max\n", "cpu.max": "max 100000\n", "pids.max": "max\n"}


def cgroup(folder, files, path="/"):
    for name, text in {**files, "membership": f"0::{path}\n"}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return watch["Cgroup"](str(folder), str(folder / "membership"))


@pytest.mark.parametrize(
    ("files", "path"), [(V1, "/docker/abc"), (V2, "/"), ({f"docker/abc/{k}": v for k, v in V2.items()}, "/docker/abc")]
)
def test_limits_and_breaches_are_read(tmp_path, files, path):
    found = cgroup(tmp_path, files, path)
    assert found.unenforced(WANTED) == []
    assert found.unenforced(WANTED | {"cpus": 0.25}) == ["cpus"]
    assert (found.breaches("memory"), found.breaches("pids")) == (2, 3)


@pytest.mark.parametrize("files", [V1 | OPEN_V1, V2 | OPEN_V2, {}])
def test_a_limit_that_is_open_or_out_of_sight_is_not_enforced(tmp_path, files):
    assert cgroup(tmp_path, files).unenforced(WANTED) == ["memory", "cpus", "pids"]


def test_folders_too_deep_to_count_are_over_any_limit(tmp_path):
    (tmp_path / "/".join("d" * 100)).mkdir(parents=True)
    assert 100 * 4096 <= watch["written"]([str(tmp_path)], 0, 1 << 50) < 1 << 50
    for depth in range(101, watch["MAX_DEPTH"] + 3):
        (tmp_path / "/".join("d" * depth)).mkdir()
    assert watch["written"]([str(tmp_path)], 0, 1 << 50) > 1 << 50
    watch["os"].removedirs(tmp_path / "/".join("d" * depth))
