"""A controller that does not share the engine's network, or its folders."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator.engine.own_container import OwnContainer, own_id
from orchestrator.image.build import build_image
from tests.support.controllers import controller
from tests.support.engine import leftovers

TASK = """
    import json, pathlib, requests
    from orchestrator import *
    from orchestrator.demo import *
    from tests.support.engine import leftovers
    with ScriptedModel(tls_hosts=["api.anthropic.com"]) as model, ScriptedModel() as service:
        pathlib.Path("/tmp/settings.json").write_text(json.dumps(model.settings()))
        pathlib.Path("/tmp/workspace").mkdir()
        options = Options(
            home="/state", connect_to=model.connect_to, ca_file=model.ca_file, forward_port=[service.port]
        )
        with IsolatedServer("/clone", "/work/data", "/tmp/settings.json", options=options) as server:
            task = server.submit(script(write("made.txt", "inside"), say("done")), workspace_root="/tmp/workspace")
            seen = {
                "status": server.wait_task(task, 60)["status"],
                "made": pathlib.Path("/tmp/workspace/made.txt").read_text(),
                "health": requests.get(server.base_url + "/api/health").status_code,
                "forwarded": server.exec(f"curl -s 127.0.0.1:{service.port}/v1/models").exit_code,
                "own network": server.exec("ls /sys/class/net").stdout.split(),
            }
    print(json.dumps({**seen, "left": leftovers(options)}))
"""
TRY = "try: server.start(200)\nexcept OrchestratorError as error: print(error)"
START = """
    from orchestrator import *
    options = Options(home={home!r}, env={{"OPENAI_API_KEY": "none"}})
    try:
        IsolatedServer("/clone", {data_root!r}, options=options).start()
    except EngineError as error:
        print(error)
"""


def test_a_controller_in_a_container_runs_a_task_with_a_model_on_its_own_loopback(in_container, volume, tmp_path):
    """Field cases 8 and 9: its home is a named volume, and its data root a bind mount under another path."""
    done = in_container(TASK, f"--volume={volume}:/state", f"--volume={tmp_path}:/work")
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert "eth0" not in seen.pop("own network")
    assert seen == {"status": "completed", "made": "inside", "health": 200, "forwarded": 0, "left": []}
    assert (tmp_path / "data/.orchestrator/git/HEAD").is_file()


@pytest.mark.parametrize(
    ("home", "data_root", "unseen"), [("/own", None, "/own"), ("/state", "/state/ram/d", "/ram/d")]
)
def test_a_folder_that_only_the_container_has_is_refused_by_name(home, data_root, unseen, in_container, volume):
    """Field case 8."""
    done = in_container(START.format(home=home, data_root=data_root), f"--volume={volume}:/state", "--tmpfs=/state/ram")
    cause, hint = done.stdout.splitlines()
    assert "cannot see" in cause and cause.endswith(unseen), done.stderr
    assert "volume or bind mount" in hint and "/state" in hint


def hiding(folder):
    """A prefix for a process that has a folder of its own at this path, as a Mac has beside its virtual machine."""
    return ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', folder]


@pytest.mark.parametrize(("exists", "why"), [(True, "sees another folder at"), (False, "cannot see")])
@pytest.mark.root
def test_start_says_so_if_the_engine_has_another_folder_or_none(
    exists, why, reference, settings_file, options, tmp_path
):
    """Field case 8."""
    root = tmp_path / "unshared/data"
    (root if exists else root.parent).mkdir(parents=True)
    with controller(TRY, reference, root, settings_file, prefix=hiding(root.parent)) as process:
        assert f"{why} {root}" in process.stdout.read()
    assert list(root.glob("*")) == [] and leftovers(options) == []


@pytest.mark.root
def test_start_says_so_if_the_engine_lacks_our_home(reference, settings_file, options, tmp_path):
    """Field case 8."""
    with controller(TRY, reference, tmp_path / "data", settings_file, prefix=hiding(options.home)) as process:
        assert f"cannot see {options.home}" in process.stdout.read()


@pytest.mark.root
def test_a_folder_for_checks_is_tried_before_any_work(reference, settings_file, options, tmp_path):
    """Field case 8."""
    body = f"""
        from pathlib import Path
        from orchestrator.sandbox.commands import require_shared
        for folder in Path(settings).parent, Path(data_root):
            own = server.options
            try: print(require_shared(folder, {build_image(None, options).id!r}, own.limits, own.home))
            except EngineError as error: print(error.cause)
    """
    (hidden := tmp_path / "unshared").mkdir()
    apart = ["unshare", "--uts", "sh", "-c", 'hostname job && exec "$@"', "sh", *hiding(hidden)]
    with controller(body, reference, hidden, settings_file, prefix=apart) as process:
        shared, unshared = process.stdout.read().splitlines()
    assert shared == "None" and f"cannot see {hidden}" in unshared


@pytest.mark.root
def test_a_sandbox_on_another_network_outlives_up_and_its_bridge_ends_with_it(reference, options, tmp_path):
    """As in a CI job beside Docker in Docker: a shared folder, but another host name and loopback."""
    script = """
        hostname job && ip link set lo up
        url=$(orchestrator up --repo "$0" --env OPENAI_API_KEY=none --json | python -c \
            'import json, sys; print(json.load(sys.stdin)["url"])')
        sleep 1.5
        curl --noproxy '*' -s -o /dev/null -w '%{http_code} ' "$url/api/health"
        pgrep --count --full 'bridge[.]py'
        orchestrator down --all >&2
        timeout 20 sh -c 'while pgrep --full "bridge[.]py"; do sleep 0.1; done' >&2
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["unshare", "--uts", "--net", "--pid", "--fork", "--mount-proc", "bash", "-ec", script, reference]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout.split()) == (0, ["200", "1"]), done.stderr
    assert leftovers(options) == []


def test_the_innermost_mount_decides():
    mounts = [("bind", "/srv/job", "/w"), ("volume", "/volumes/v/_data", "/w/state"), ("tmpfs", "", "/w/ram")]
    rows = [{"Type": kind, "Source": source, "Destination": at} for kind, source, at in mounts]
    own = OwnContainer.of({"Id": "id", "HostConfig": {}, "Mounts": rows})
    found = [own.on_host(Path(path)) for path in ("/w", "/w/state/a", "/w/states", "/w/ram/a", "/work")]
    assert found == [Path("/srv/job"), Path("/volumes/v/_data/a"), Path("/srv/job/states"), None, None]


@pytest.mark.parametrize(
    ("mount", "is_ours"),
    [
        ("/var/lib/docker/containers/{}/hostname /etc/hostname", True),
        ("/containers/storage/overlay-containers/{}/userdata/hostname /etc/hostname", True),
        ("/ /var/lib/docker/containers/{}/mounts/shm", False),
    ],
)
def test_a_host_that_only_has_containers_is_not_one(mount, is_ours, tmp_path):
    (tmp_path / "mountinfo").write_text(f"9 8 254:0 {mount.format('ab' * 32)} rw - ext4 /dev/vda rw\n")
    assert own_id(tmp_path / "mountinfo") == ("ab" * 32 if is_ours else None)
