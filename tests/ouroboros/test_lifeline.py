"""What happens when a controller or a container is killed."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from orchestrator.demo import commit_all, reference_clone
from orchestrator.engine.connection import connect
from orchestrator.errors import DataRootError
from orchestrator.files.git import git, git_lines
from orchestrator.ouroboros.server import IsolatedServer
from orchestrator.sandbox.cleanup import collect_garbage
from orchestrator.waiting import poll
from tests.support.controllers import COMMIT, controller
from tests.support.engine import leftovers, running

EVOLVE_AND_WAIT = f"""
server.start()
commit = server.exec({COMMIT.format(version="2.0.0")!r}).stdout.strip()
server.exec("echo draft >draft.txt")
{{more}}
print(commit)
sys.stdin.read()
"""


def containers_of(server):
    return sorted(container.name for container in server.handle.containers.values())


@pytest.mark.parametrize("more", ["", "os.fork() or (sys.stdin.read(), os._exit(0))"], ids=["alone", "forked child"])
def test_a_killed_controller_takes_only_its_own_sandbox(more, reference, settings_file, options, tmp_path):
    """Field case 1, after readiness."""
    data = tmp_path / "data"
    with (
        IsolatedServer(reference, None, settings_file, options=options) as neighbour,
        controller(EVOLVE_AND_WAIT.format(more=more), reference, data, settings_file) as process,
    ):
        commit = process.stdout.readline().strip()
        assert len(running(options)) == 2 * len(containers_of(neighbour))
        process.kill()
        assert poll(lambda: running(options) == containers_of(neighbour) or None, 30)
        assert len(collect_garbage(options.state)) == 1
        assert neighbour.wait_for_health(5)
        with IsolatedServer(reference, data, settings_file, options=options) as again:
            assert again.attestation["repo_head"] == commit
    assert leftovers(options) == []


def test_a_controller_killed_before_readiness(reference, settings_file, options, tmp_path):
    """Field case 1, before readiness."""
    env = os.environ | {"OUROBOROS_REFERENCE_FAULT": "never-ready"}
    with controller("server.start()", reference, tmp_path / "data", settings_file, env=env) as process:
        assert poll(lambda: any(name.endswith("-gateway") for name in running(options)) or None, 120)
        process.kill()
    assert poll(lambda: not running(options) or None, 30)


def test_a_forked_child_does_not_stop_its_parents_server(reference, settings_file, options, tmp_path):
    body = """
    with server:
        if not os.fork():
            sys.exit()
        os.wait()
        print(server.wait_for_health(5))
    """
    with controller(body, reference, tmp_path / "data", settings_file) as process:
        assert process.communicate()[0] == "True\n"


def test_it_continues_after_a_kill_and_refuses_another_clone(reference, settings_file, options, tmp_path):
    """Field case 23."""
    data = tmp_path / "data"
    with controller(EVOLVE_AND_WAIT.format(more=""), reference, data, settings_file) as process:
        commit = process.stdout.readline().strip()
        (sandbox,) = [name for name in running(options) if name.endswith("-sandbox")]
        connect().api.kill(sandbox)
        process.kill()
    left = [data / "state/worker_pids.json", data / "state/held.lock", data / ".orchestrator/git/index.lock"]
    for path in *left, data / "user_files/poetry.lock":
        path.touch()
    with IsolatedServer(reference, data, settings_file, options=options) as server:
        assert [path for path in left if path.exists()] == []
        assert (data / "user_files/poetry.lock").exists()
        attested = server.attestation
        assert (attested["repo_head"], attested["runtime_version"], attested["ok"]) == (commit, "2.0.0", True)
        assert [name for name in running(options) if name.endswith("-sandbox")] == [
            f"orchestrator-{server.name}-sandbox"
        ]

    other = reference_clone(tmp_path / "other")
    (other / "README").write_text("Other code.\n")
    with pytest.raises(DataRootError, match="grew from other code"):
        IsolatedServer(commit_all(other, "Differ"), data, settings_file, options=options).start()
    with IsolatedServer(reference, data, settings_file, options=options) as server:
        assert server.head() == commit


def test_a_start_waits_for_the_sandbox_of_a_dead_controller(reference, settings_file, options, tmp_path):
    data = tmp_path / "data"
    env = os.environ | {"OUROBOROS_REFERENCE_FAULT": "ignore-sigterm"}
    with controller(EVOLVE_AND_WAIT.format(more=""), reference, data, settings_file, env=env) as process:
        process.stdout.readline()
        (old,) = [name for name in running(options) if name.endswith("-sandbox")]
        os.kill(process.pid, signal.SIGKILL)
        process.wait()
        with IsolatedServer(reference, data, settings_file, options=options) as server:
            ended = connect().api.inspect_container(old)["State"]["FinishedAt"]
            assert "1" < ended < connect().api.inspect_container(f"orchestrator-{server.name}-sandbox")["Created"]


def test_a_clean_stop_saves_uncommitted_edits_and_commits_export(reference, settings_file, options, tmp_path):
    server = IsolatedServer(reference, tmp_path / "data", settings_file, options=options)
    with server:
        commit = server.exec(COMMIT.format(version="2.0.0")).stdout.strip()
        server.exec("echo new >new.txt; echo '# edit' >>server.py; rm .gitignore")
    with server:
        assert server.exec("git status --porcelain").stdout.splitlines() == [
            " D .gitignore",
            " M server.py",
            "?? new.txt",
        ]
        server.exec("git checkout -q . && rm new.txt")
    with server:
        assert server.exec("git status --porcelain").stdout == ""
    assert fetched(server, reference, tmp_path) == commit


def test_commits_of_a_temporary_data_root_export_after_stop(reference, settings_file, options, tmp_path):
    with IsolatedServer(reference, None, settings_file, options=options) as server:
        commit = server.exec(COMMIT.format(version="2.0.0")).stdout.strip()
    assert not server.data_root.exists()
    assert fetched(server, reference, tmp_path) == commit


def fetched(server, clone, folder):
    git(folder, "clone", "-q", clone, "mine")
    git(folder / "mine", "fetch", "-q", server.export_bundle(folder / "evolved.bundle"), "HEAD")
    return git_lines(folder / "mine", "rev-parse", "FETCH_HEAD")[0]


def test_a_caller_who_is_not_root_can_delete_everything(settings_file, options):
    """Field case 6. Run as root, it plays a user with no passwd entry who may read the interpreter and nothing more."""
    folder = Path(tempfile.mkdtemp())
    clone, data = reference_clone(folder / "clone"), folder / "data"
    data.mkdir(0o700)
    settings = Path(shutil.copy(settings_file, data))
    settings.chmod(0o600)
    become = []
    if os.getuid() == 0:
        subprocess.run(["chown", "-R", "54321:54321", folder], check=True)
        group = os.stat(connect().endpoint.removeprefix("unix://")).st_gid
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        become = ["setpriv", "--reuid=54321", "--regid=54321", f"--groups={group}", *reading]
    env = os.environ | {
        "HOME": str(folder),
        "ORCHESTRATOR_HOME": str(folder / "home"),
        "DOCKER_HOST": connect().endpoint,
    }
    body = EVOLVE_AND_WAIT.format(more="server.exec('mkdir -p /data/a/b; touch /data/a/b/c')")
    with controller(body, clone, data, settings, become, env) as process:
        assert len(process.stdout.readline().strip()) == 40
    theirs = options.replace(home=folder / "home")
    assert poll(lambda: not running(theirs) or None, 30)
    with controller("from orchestrator.cli.main import main; main(['gc'])", clone, data, settings, become, env) as gc:
        assert "removed" in gc.communicate()[0]
    assert leftovers(theirs) == []
    assert (data / "a/b/c").stat().st_uid == folder.stat().st_uid
    subprocess.run([*become, "rm", "-r", "--interactive=never", folder], check=True)
