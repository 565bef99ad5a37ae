"""Runs every example in the manual as it is written, against the reference server and the scripted model.

`@runs(page, *languages)` claims a page's blocks for a test, which fails unless it uses them. The last test fails if a
block has no claim.
"""

import contextlib
import json
import re
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from base64 import b64encode
from multiprocessing.connection import wait

import pytest
import requests
from distributed.security import Security

from orchestrator import IsolatedServer, RunOptions, Snapshot, load_tasks, run
from orchestrator.demo import ScriptedModel, echo, say, shell, write
from orchestrator.image.base import base_image
from orchestrator.image.build import build_image
from tests.support.docs import INDENTED, PAGES, ROOT, examples, run_script, running
from tests.support.task_folders import REWARD, task_folder

CLAIMED = set()
TASK = {"id": "bug", "description": "Fix the bug", "check": "test -f fixed"}
PLAYBOOK = {"Fix the bug": [write("fixed", "yes")], "2 + 2": [say("4")], "3 + 3": [say("6")]}


def runs(page, *languages, under=None):
    """Give the test, as `page`, the blocks in these languages: all of them, or those under one heading."""
    blocks = [block for block in examples(page) if block.language in languages and under in (None, block.heading)]
    CLAIMED.update((page, block.line) for block in blocks)
    return pytest.mark.parametrize("page", [blocks], ids=[page], indirect=True)


class Page:
    def __init__(self, blocks):
        self.blocks, self.unused = blocks, set(blocks)

    def take(self, language):
        blocks = [block for block in self.blocks if block.language == language]
        assert blocks, f"the page has no {language} block"
        self.unused -= set(blocks)
        return [block.code for block in blocks]

    def run(self, language, cwd, **env):
        """Run the blocks in order as one script, as a reader would."""
        return run_script("\n".join(self.take(language)), cwd, language, env)


@pytest.fixture
def page(request):
    page = Page(request.param)
    yield page
    assert not page.unused, "the test claims blocks that it did not use"


@pytest.fixture
def folder(tmp_path, reference, settings_file, model, options):
    """The reader's current folder, with the files that most examples name."""
    shutil.copytree(reference, tmp_path / "ouroboros")
    (tmp_path / "project").mkdir()
    write_tasks(tmp_path / "tasks.jsonl")
    model.playbook.update(PLAYBOOK)
    yield tmp_path
    (tmp_path / "images.tar").unlink(missing_ok=True)
    run_script("orchestrator down --all", tmp_path)


@pytest.fixture
def exported(model):
    """The variables of a reader who has a key in the environment and no settings file."""
    return {name: str(value) for name, value in model.settings().items()}


def write_tasks(path, **fields):
    path.write_text(json.dumps(TASK | fields) + "\n")


def results(run_folder):
    return [json.loads(line) for line in (run_folder / "results.jsonl").read_text().splitlines()]


def outcomes(run_folder):
    return [result["outcome"] for result in results(run_folder)]


def sandboxes(folder):
    return [row["name"] for row in json.loads(run_script("orchestrator ls --json", folder))]


def ask_the_running_server(folder, question):
    (name,) = sandboxes(folder)
    server = IsolatedServer.attach(name)
    return server.wait_task(server.submit(question), timeout=60)["result"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@runs("README.md", "python", "sh")
def test_readme(page, folder, exported):
    assert "done" in page.run("python", folder, **exported)
    assert (folder / "project/fixed").read_text() == "yes"
    page.run("sh", folder, **exported)
    assert outcomes(folder / "runs/first") == ["passed"]


@runs("docs/servers.md", "python")
def test_servers_from_python(page, folder):
    printed = page.run("python", folder)
    assert re.search(r"completed [0-9a-f]{40}", printed) and "the command was cancelled" in printed
    assert (folder / "project/fixed").exists()
    assert any((folder / "data").iterdir())


@runs("docs/servers.md", "sh")
def test_servers_from_the_command_line(page, folder):
    assert "Reference server" in page.run("sh", folder)
    assert (folder / "project/fixed").exists()
    assert sandboxes(folder) == []


@runs("docs/terminal-bench.md", "sh")
def test_terminal_bench(page, folder, exported, options):
    base, test = build_image(None, options).tag, REWARD.format("[ -f fixed ]")
    task_folder(folder / "terminal-bench/bug", f"FROM {base}\nWORKDIR /app", "Fix the bug", test, "touch fixed")
    assert "1 of 1 pass with their solution" in page.run("sh", folder, **exported)
    assert outcomes(folder / "runs/oracle") == outcomes(folder / "runs/tb") == ["passed"]


@runs("docs/batch.md", "sh", under="Trying a benchmark first")
def test_validate(page, folder):
    write_tasks(folder / "tasks.jsonl", solution="touch fixed")
    assert "1 of 1 pass with their solution" in page.run("sh", folder, ORCHESTRATOR_REPEAT="1")


@runs("docs/public-benchmarks.md", "json", "csv", "sh", "python")
def test_public_benchmarks(page, folder, model):
    exercise = "polyglot-benchmark/python/exercises/practice/one"
    files = {
        "gaia/metadata.jsonl": page.take("json")[0],
        "gaia/amounts.csv": page.take("csv")[0],
        f"{exercise}/.meta/config.json": '{"files": {"solution": ["one.py"]}}',
        f"{exercise}/.docs/instructions.md": "Set n to 1.",
        f"{exercise}/one.py": "",
        f"{exercise}/one_test.py": "from one import n\nfrom unittest import TestCase\n"
        "class One(TestCase):\n    def test(self): self.assertEqual(n, 1)\n",
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    model.playbook |= {
        "amounts": [shell("awk -F, '{n += $2} END {print \"FINAL ANSWER: \" n}' amounts.csv"), echo()],
        "planets": [say("FINAL ANSWER: mercury,venus")],
        "Australia": [say("FINAL ANSWER: Canberra")],
        "Set n": [shell("test -e .meta || echo n=1 >one.py")],
    }

    page.run("python", folder)
    page.run("sh", folder)

    *first, rescored, redone = ((r["id"], r["outcome"], r["revision"]) for r in results(folder / "runs/gaia"))
    assert sorted(first) == [("q1", "passed", None), ("q2", "passed", None), ("q3", "failed", None)]
    assert (rescored, redone) == (("q3", "passed", "rescored"), ("q1", "passed", "redone"))
    assert sum("Australia" in call.task for call in model.calls if call.kind == "task") == 1
    assert outcomes(folder / "runs/polyglot") == ["passed"]


@runs("docs/batch.md", "python")
def test_batch_from_python(page, folder):
    assert "report.html" in page.run("python", folder)
    assert outcomes(folder / "runs/first") == ["passed"]


@runs("docs/batch.md", "sh", under="Running a benchmark")
def test_batch_from_the_command_line(page, folder, model):
    model.cost = None

    page.run("sh", folder)

    assert results(folder / "runs/first")[0]["cost_usd"] is None


@runs("docs/model-calls.md", "sh", "python")
def test_model_calls(page, folder, model, exported):
    model.cost = None
    page.run("sh", folder, **exported)
    assert results(folder / "runs/capped")[0]["cost_usd"] == pytest.approx(2 * (100 * 3 + 10 * 15) / 1e6)
    assert page.run("python", folder).splitlines() == [f"scripted 200 0.00045 {n} messages" for n in (1, 3)]


@runs("docs/viewer.md", "sh", "python")
def test_viewer(page, folder):
    run_script("orchestrator run tasks.jsonl --repo ouroboros --settings settings.json --out runs/first", folder)
    view, show = page.take("sh")
    with running(view, folder, stdout=subprocess.PIPE, text=True) as process, process.stdout:
        assert "Search all trajectories" in requests.get(process.stdout.readline().strip()).text
    assert "write_file\n  > path: fixed" in run_script(show, folder)
    assert json.loads((folder / "trajectory.json").read_text())["agent"]["name"] == "ouroboros"
    assert "agent ['write_file']" in page.run("python", folder)


@runs("docs/reports.md", "sh", "python")
def test_reports(page, folder, model, monkeypatch):
    monkeypatch.chdir(folder)
    for out in "runs/first", "runs/second":
        run("tasks.jsonl", RunOptions(repo="ouroboros", settings="settings.json", out=out, quiet=True))
        model.playbook.clear()

    page.run("sh", folder)
    assert (folder / "public/report.html").exists()
    assert "bug" in (folder / "runs/second/comparison.md").read_text()
    assert re.search(r"value=0\.0,.*\['bug'\] runs/second/comparison\.html", page.run("python", folder))


@runs("docs/task-files.md", "json", "csv", "python")
def test_task_files(page, tmp_path):
    (tmp_path / "projects/sum").mkdir(parents=True)
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/test_sum.py").touch()
    (tmp_path / "tasks.jsonl").write_text(*page.take("json"))
    (tmp_path / "tasks.csv").write_text(*page.take("csv"))

    tasks = load_tasks(tmp_path / "tasks.jsonl")
    assert [(task.id, task.timeout) for task in tasks] == [("fix-sum", 600), ("greet", None)]
    assert load_tasks(tmp_path / "tasks.csv") == tasks
    assert page.run("python", tmp_path) == "['fix-sum']\n"


@runs("docs/pools.md", "python")
def test_pools(page, folder):
    assert page.run("python", folder).split() == ["4", "6"]


@pytest.fixture
def box(folder, options):
    (folder / "box").mkdir()
    (folder / "box/Dockerfile").write_text(f"FROM {base_image(options.state)}\n")
    return folder / "box"


@runs("docs/environments.md", "python")
def test_environments(page, folder, box):
    assert page.run("python", folder).split() == ["0", "hello", "True", "200", "one", "two"]
    assert (folder / "results/sorted.txt").read_text() == "a\nb\n"


@runs("docs/asyncio.md", "python")
def test_asyncio(page, folder, box):
    assert page.run("python", folder).splitlines() == ["['4', 1, 2]", "the command has been killed"]


@runs("docs/inspect.md", "python", "sh")
def test_inspect(page, box):
    (box / "hello.py").write_text(*page.take("python"))
    assert re.search(r"accuracy +1\.0", page.run("sh", box, XDG_DATA_HOME=str(box.parent / "data")))


@runs("docs/other-servers.md", "python")
def test_other_servers(page, folder):
    assert page.run("python", folder).split() == ["hello"]


@runs("docs/snapshots.md", "python")
def test_snapshots_from_python(page, folder):
    assert "'name': 'gen1'" in page.run("python", folder)
    assert [snapshot.name for snapshot in Snapshot.all()] == ["gen1"]


@runs("docs/snapshots.md", "sh")
def test_snapshots_from_the_command_line(page, folder):
    name = json.loads(run_script("orchestrator up --repo ouroboros --settings settings.json --json", folder))["name"]
    IsolatedServer.attach(name).exec("echo kept > /data/note")
    page.run("sh", folder, name=name)
    (fork,) = set(sandboxes(folder)) - {name}
    assert IsolatedServer.attach(fork).exec("cat /data/note").stdout == "kept\n"


@runs("docs/pytest.md", "toml", "python")
def test_pytest_plugin(page, folder):
    project = folder / "project"
    (project / "tests").mkdir()
    shutil.copy(folder / "settings.json", project / "tests")
    test, conftest = page.take("python")
    (project / "pyproject.toml").write_text(*page.take("toml"))
    (project / "tests/test_it.py").write_text(test)
    assert "1 passed" in run_script("pytest", project)

    # Without the ini file, only the factory names a clone.
    (project / "pyproject.toml").write_text("")
    (project / "conftest.py").write_text(conftest)
    assert "1 passed" in run_script("pytest", project)


@runs("docs/migrating.md", "diff")
def test_migrating(page, folder, model):
    imports, submit, construct = (
        "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-")) for diff in page.take("diff")
    )
    driver = f"""
import hashlib, pathlib
{imports}
clone, data_root, settings_path, key = "ouroboros", "data", "settings.json", "{model.key}"
digest = hashlib.sha256(pathlib.Path(settings_path).read_bytes()).hexdigest()
body = dict(description="Fix the bug", workspace_root="project")
{construct}
with server:
{submit}
    server.wait_task(created["task_id"])
    print(server.exec("printenv OUROBOROS_WORKER_START_METHOD").stdout)
"""
    assert run_script(driver, folder, "python").split() == ["spawn"]
    assert (folder / "project/fixed").exists()


@runs("docs/reference-server.md", "python", under="Reference server")
def test_reference_server(page, folder):
    assert (folder / "ouroboros/VERSION").read_text().strip() in page.run("python", folder)


@runs("docs/reference-server.md", "python", under="From the command line")
def test_a_scripted_model_left_running(page, folder):
    write_tasks(folder / "tasks.jsonl", check="true")
    settings = folder / "scripted.json"
    with running(*page.take("python"), folder, "python") as process:
        while not (settings.exists() and settings.read_text()):
            assert process.poll() is None
            time.sleep(0.05)
        run_script("orchestrator run tasks.jsonl --repo ouroboros --settings scripted.json --out run", folder)
    assert outcomes(folder / "run") == ["passed"]


@runs("docs/configuration.md", "toml")
def test_configuration(page, tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text(*page.take("toml"))
    monkeypatch.setenv("ORCHESTRATOR_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("HOME", str(tmp_path))
    options = RunOptions()
    assert (options.repo, options.memory) == (tmp_path / "src/ouroboros", 2 << 30)
    assert int(options.set["OUROBOROS_MAX_WORKERS"]) == 2
    assert any("pypi" in host for host in options.allow_host)


@runs("docs/settings.md", "console")
def test_settings(page, tmp_path):
    live = {"ANTHROPIC_API_KEY": "sk-made-up", "GITHUB_TOKEN": "x", "TOTAL_BUDGET": 10, "OUROBOROS_MAX_WORKERS": 4}
    (tmp_path / "live.json").write_text(json.dumps(live))
    (transcript,) = page.take("console")
    command, shown = transcript.removeprefix("$ ").removesuffix("...\n").split("\n", 1)
    assert run_script(command, tmp_path)[: len(shown)] == shown


@runs("docs/providers.md", "sh", "json", "toml")
def test_providers(page, tmp_path):
    assert re.search(r"openai-compatible +granted .*127\.0\.0\.1:11434", page.run("sh", tmp_path))

    (rows,) = page.take("json")
    settings = {
        "OUROBOROS_CONNECTIONS": json.loads(rows),
        "OUROBOROS_MODEL": "openrouter@team::some/model",
        "OUROBOROS_MODEL_LIGHT": "openrouter@spare::some/model",
    }
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    printed = run_script("orchestrator plan --settings settings.json", tmp_path)
    assert {"team", "spare"} <= set(re.findall(r"openrouter@(\w+) +granted", printed)), printed

    (tmp_path / "acme.toml").write_text(*page.take("toml"))
    command = "orchestrator --config acme.toml plan --set OUROBOROS_MODEL=acme::large"
    assert re.search(r"acme +granted .*llm\.acme\.example", run_script(command, tmp_path, env={"ACME_API_KEY": "k"}))


@runs("docs/network.md", "sh", under="A mock provider")
def test_a_mock_provider(page, folder):
    with ScriptedModel(tls_hosts=["api.anthropic.com"], playbook=PLAYBOOK) as mock:
        shutil.copy(mock.ca_file, folder / "mock-ca.pem")
        page.run("sh", folder, MOCK_PORT=str(mock.port), ANTHROPIC_API_KEY=mock.key)
        assert ask_the_running_server(folder, "What is 2 + 2?") == "4"
    assert mock.calls[-1].headers["x-api-key"] == mock.key


@contextlib.contextmanager
def proxy_to(port):
    """A proxy that tunnels every CONNECT to one port on loopback. Yields its own port and the requests it got."""
    requests = []

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            head = b""
            while (line := self.rfile.readline()).strip():
                head += line
            requests.append(head.decode())
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as target:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {self.connection: target, target: self.connection}
                while data := (source := wait(list(other))[0]).recv(65536):
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1], requests
        finally:
            server.shutdown()


@runs("docs/network.md", "sh", under="Behind a company's proxy")
def test_behind_a_proxy(page, folder):
    with ScriptedModel(tls_hosts=["model.test"], playbook=PLAYBOOK) as mock, proxy_to(mock.port) as (port, requests):
        shutil.copy(mock.ca_file, folder / "company.pem")
        (folder / "settings.json").write_text(json.dumps(mock.settings()))
        page.run("sh", folder, PROXY=f"http://me:word@127.0.0.1:{port}")
        assert ask_the_running_server(folder, "What is 2 + 2?") == "4"
    assert requests[-1].startswith("CONNECT model.test:443 ")
    assert b64encode(b"me:word").decode() in requests[-1]


@runs("docs/laptops.md", "sh", under="On a laptop")
def test_laptops(page, folder):
    printed = page.run("sh", folder)
    assert "ok   gateway" in printed and "removed " in printed


@runs("docs/laptops.md", "json")
def test_the_gvisor_runtime_has_the_name_that_the_page_uses(page):
    ((name, runtime),) = json.loads(*page.take("json"))["runtimes"].items()
    assert f"--runtime {name} " in (ROOT / "docs/laptops.md").read_text()
    assert "--host-uds=all" in runtime["runtimeArgs"]


@runs("docs/laptops.md", "sh", under="Shell completion")
def test_bash_completes_commands_flags_and_sandboxes(page, options, tmp_path):
    sandbox = options.home / "sandboxes/another-engine/calm-otter-1a2b3c"
    sandbox.mkdir(parents=True)
    (sandbox / "record.json").touch()
    press_tab = """
        tab() {
            COMP_WORDS=(orchestrator "$@") COMP_CWORD=$# COMPREPLY=()
            _orchestrator_completion orchestrator
            echo "${COMPREPLY[*]}"
        }
        tab doc; tab image p; tab up --untracked e; tab logs calm
    """
    printed = run_script("".join([*page.take("sh"), press_tab]), tmp_path)
    assert printed.splitlines() == ["doctor", "prune pull push", "exclude", sandbox.name]


@runs("docs/images.md", "sh")
def test_images(page, folder):
    assert "loaded orchestrator-repo:" in page.run("sh", folder)


@pytest.fixture
def pipeline(folder):
    (folder / "bench").mkdir()
    for name in "tasks.jsonl", "settings.json":
        shutil.copy(folder / name, folder / "bench")
    return folder


@runs("docs/ci.md", "sh")
def test_ci(page, pipeline):
    first, gates = page.take("sh")
    script = f"{first}\ncp -a run baseline\n{gates}"
    assert "no drop beyond the noise" in run_script(
        script, pipeline, env={"GITHUB_STEP_SUMMARY": str(pipeline / "job.md")}
    )
    assert outcomes(pipeline / "run") == ["passed"]
    assert (pipeline / "run/summary.md").read_text() in (pipeline / "job.md").read_text()


def test_the_pipelines_have_the_same_commands_and_those_run(pipeline):
    github, gitlab = (
        re.findall(
            r"(?:test -f .*)?orchestrator (?:image|doctor --repo|run) .*", (ROOT / "examples/ci" / name).read_text()
        )
        for name in ("github.yml", "gitlab.yml")
    )
    assert github == gitlab and len(github) == 4
    # Takes a minute, and has tests of its own.
    github.remove("orchestrator doctor --repo ouroboros")
    run_script("\n".join(github), pipeline, env={"ORCHESTRATOR_PRICE": "openai-compatible::scripted=1/1"})
    assert 'tests="1"' in (pipeline / "run/junit.xml").read_text()


def assert_a_worker_passed_the_task(folder):
    (result,) = results(folder / "runs/farm")
    # Only a worker's records name the tree that it built.
    assert result["outcome"] == "passed" and result["tree"]


@runs("docs/farms.md", "sh", under="Start")
def test_a_farm(page, folder):
    page.run("sh", folder, SCHEDULER="127.0.0.1", WORKER="127.0.0.1", PORT=free_port())
    assert_a_worker_passed_the_task(folder)


@runs("docs/farms.md", "python")
def test_a_local_cluster(page, folder):
    page.run("python", folder)
    assert_a_worker_passed_the_task(folder)


@runs("docs/farms.md", "sh", under="TLS")
def test_a_farm_with_tls(page, folder):
    security, port = Security.temporary(), free_port()
    (folder / "ca.pem").write_text(security.tls_ca_file)
    (folder / "controller.pem").write_text(security.tls_client_cert)
    (folder / "controller.key").write_text(security.tls_client_key)
    flags = "--host 127.0.0.1 --protocol tls --no-dashboard --dashboard-address 127.0.0.1:0"
    flags += " --tls-ca-file ca.pem --tls-cert controller.pem --tls-key controller.key"
    cluster = f"dask scheduler --port {port} {flags} & dask worker tls://127.0.0.1:{port} --no-nanny {flags}"
    with running(cluster, folder):
        page.run("sh", folder, SCHEDULER="127.0.0.1", PORT=port)
    assert_a_worker_passed_the_task(folder)


# test_tutorial.py runs every block of the tutorial.
@pytest.mark.parametrize("name", [name for name in PAGES if name != "docs/tutorial.md"])
def test_every_example_is_run(name):
    remedies = {INDENTED: "make it a fenced block", "text": "it holds commands, so mark it as sh"}
    missed = [
        f"{name}:{block.line}: {remedies.get(block.language, 'no test runs it')}"
        for block in examples(name)
        if (name, block.line) not in CLAIMED
    ]
    assert not missed, "run each block with @runs, or put <!-- not run: REASON --> before it:\n" + "\n".join(missed)


@runs("docs/evolve.md", "sh")
def test_evolve(page, folder, model):
    (folder / "evolve.json").write_text(json.dumps(model.settings(evolve=True)))
    for name in "train", "test", "more":
        write_tasks(folder / f"{name}.jsonl", id=name)
    with IsolatedServer(folder / "ouroboros", folder / "data", folder / "settings.json") as server:
        good = server.head()
        server.exec("echo broken >server.py; git commit -qam Break")

    assert f"the next start runs {good[:12]}" in page.run("sh", folder)

    evolved = results(folder / "runs/evolved")
    assert [(each["id"], each["generation"]) for each in evolved] == [("train", 0), ("test", 0), ("test", 1)]
    assert results(folder / "runs/more")[0]["commit"] == evolved[-1]["commit"] != evolved[0]["commit"]
