"""Images go to an engine that has none and no network, so it could not build them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from orchestrator.cli.main import main
from orchestrator.demo import commit_all
from orchestrator.waiting import poll
from tests.support.private_engine import PrivateEngine

ORCHESTRATOR = Path(sys.executable).with_name("orchestrator")
REPOSITORY = "127.0.0.1:5000/team/sandboxes"
REGISTRY = "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {}}}}}\nhttp: {{addr: 127.0.0.1:5000}}"


@pytest.mark.root
def test_after_a_load_or_a_pull_a_start_builds_nothing(reference, settings_file, options, tmp_path):
    assert shutil.which("docker-registry"), "this test needs Debian's docker-registry on PATH"
    wanted, archive = ["--repo", reference, "--allow-host", "example.org"], tmp_path / "cache/images.tar"
    saved = json.loads(subprocess.check_output([ORCHESTRATOR, "image", "save", archive, *wanted, "--json"]))["saved"]
    assert any(name.startswith("orchestrator-egress:") for name in saved)
    (tmp_path / "registry.yml").write_text(REGISTRY.format(tmp_path / "registry"))

    with PrivateEngine() as engine:

        def there(*command):
            return subprocess.run([*engine.enter, *command], env=engine.env, capture_output=True, text=True)

        def cli(*arguments):
            done = there(ORCHESTRATOR, *arguments, "--json")
            assert done.returncode == 0 and "building" not in done.stderr, done.stderr
            return json.loads(done.stdout)

        def starts():
            return cli("down", cli("up", *wanted, "--settings", settings_file)["name"])["removed"]

        assert sorted(cli("image", "load", archive)["loaded"]) == sorted(saved)
        assert starts()

        assert there(ORCHESTRATOR, "image", "push", REPOSITORY, *wanted).returncode == 3
        there("sh", "-c", 'docker-registry serve "$0" >/dev/null 2>&1 &', tmp_path / "registry.yml")
        assert poll(lambda: there("curl", "--noproxy", "*", "127.0.0.1:5000/v2/").returncode == 0 or None, 30)
        assert cli("image", "push", REPOSITORY, *wanted)["pushed"] == saved
        assert sorted(tag for tag in cli("image", "prune", "--all")["removed"] if ":" in tag) == sorted(saved[1:])
        assert there("docker", "volume", "ls", "--quiet").stdout == ""
        assert there("docker", "rmi", saved[0]).returncode == 0
        assert there("docker", "images", "--quiet").stdout == ""

        assert cli("image", "pull", f"{REPOSITORY}-empty", *wanted)["pulled"] == []
        later = shutil.copytree(reference, tmp_path / "later")
        (later / "VERSION").write_text("9.9.9\n")
        partly = cli("image", "pull", REPOSITORY, "--repo", commit_all(later, "Later"))["pulled"]
        assert [name.split(":")[0].split("-")[1] for name in partly[1:]] == ["base", "dependencies", "gateway"]
        assert sorted(partly + cli("image", "pull", REPOSITORY, *wanted)["pulled"]) == sorted(saved)
        assert starts()
    archive.unlink()
    shutil.rmtree(tmp_path / "registry")


@pytest.mark.parametrize(
    "name", ["sandboxes", "team/sandboxes", "localhost:5000/a:tag", "localhost/Upper", "localhost"]
)
def test_a_repository_must_name_its_registry(name, reference):
    done = CliRunner().invoke(main, ["image", "push", name, "--repo", str(reference)])
    assert done.exit_code == 2 and "is not the name of a repository" in done.stderr


@pytest.mark.engine
def test_a_missing_or_damaged_archive(tmp_path):
    def load(*flags):
        done = CliRunner().invoke(main, ["image", "load", str(tmp_path / "images.tar"), *flags])
        return done.exit_code, done.output

    assert load("--if-exists") == (0, "nothing was loaded\n")
    assert load() == (2, f"Error: cannot read {tmp_path}/images.tar: No such file or directory\n")
    (tmp_path / "images.tar").write_text("not an archive")
    status, message = load("--if-exists")
    assert status == 3 and "could not load the archive" in message
