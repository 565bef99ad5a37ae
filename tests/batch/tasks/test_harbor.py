import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import InputError, RunOptions
from orchestrator.batch.run import choose_tasks
from orchestrator.batch.tasks import load_tasks
from orchestrator.batch.tasks.harbor import Artifact, CollectHook, Role, load_folder, parse_rewards, read_task
from orchestrator.environment.spec import HealthCheck, NetworkPolicy, Service
from orchestrator.image.dockerfile import Dockerfile

USUAL = {"instruction.md": "Do it.\n", "environment/Dockerfile": "FROM scratch\n", "tests/test.sh": "true\n"}
PUBLIC, CLOSED = NetworkPolicy("public"), NetworkPolicy("no-network")
COMPOSE = "environment/docker-compose.yaml"


@pytest.fixture
def make(tmp_path):
    def make(toml="", files=None, name="one"):
        folder = tmp_path / "set" / name
        for path, text in {"task.toml": toml, **USUAL, **(files or {})}.items():
            if text is not None:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(text.encode())
        return folder

    return make


def test_defaults(make):
    task = read_task(folder := make(), {})
    assert task.environment.services == {"main": Service(Dockerfile(folder / "environment"))}
    assert (task.agent, task.verifier) == (Role("", None, {}, PUBLIC), Role("", 600, {}, PUBLIC))
    assert (task.tests, task.artifacts) == (folder / "tests", (Artifact("/logs/artifacts"),))
    assert not any([task.solution, task.upload, task.health_check, task.verifier_environment, task.workdir])


def test_every_setting(make):
    toml = """
    artifacts = ["/app/out", {source = "/db", service = "db", exclude = ["*.tmp"]}]
    [agent]
    timeout_sec = 90
    user = 1000
    network_mode = "allowlist"
    allowed_hosts = ["PyPI.org.", "*.example.org", "192.0.2.0/24"]
    [verifier]
    env = {A = "${GIVEN}", B = "${ABSENT:-b}", C = "x${GIVEN}"}
    collect = [{command = "dump", service = "db"}]
    [solution.env]
    S = "s"
    [environment]
    allow_internet = false
    build_timeout_sec = 50
    cpus = 1.5
    memory = "2G"
    storage_mb = 100
    workdir = "/app"
    env = {TAG = "16"}
    healthcheck = {command = "test -e /ready", retries = 9}
    """
    compose = "services: {main: {environment: {TAG: lost, OWN: kept}}, db: {image: 'postgres:${TAG}'}}"
    task = read_task(folder := make(toml, {COMPOSE: compose, "solution/solve.sh": ""}), {"GIVEN": "g"})
    image = Dockerfile(folder / "environment", timeout=50)
    assert task.environment.services == {
        "main": Service(image, env={"TAG": "16", "OWN": "kept"}, cpus=1.5, memory=2 << 30, disk=100 << 20),
        "db": Service("postgres:16"),
    }
    assert task.agent == Role("1000", 90, {}, NetworkPolicy("allowlist", ("pypi.org", "*.example.org", "192.0.2.0/24")))
    assert task.verifier == Role("", 600, {"A": "g", "B": "b", "C": "x${GIVEN}"}, CLOSED)
    assert task.health_check == HealthCheck(("bash", "-c", "test -e /ready"), interval=5, retries=9)
    assert task.artifacts[1:] == (Artifact("/app/out"), Artifact("/db", "db", ("*.tmp",)))
    assert task.collect == (CollectHook("dump", "db", 60, ""),)
    assert (task.workdir, task.solution, task.solution_env) == ("/app", folder / "solution", {"S": "s"})


def test_a_prebuilt_image_beats_the_dockerfile_and_gets_the_files_only_without_one(make):
    folder = make('environment.docker_image = "made"', {"environment/data": ""})
    task = read_task(folder, {})
    assert (task.environment.services["main"].image, task.upload) == ("made", None)
    (folder / "environment/Dockerfile").unlink()
    assert read_task(folder, {}).upload == folder / "environment"


@pytest.mark.parametrize(
    ("toml", "files", "image", "has_tests", "network"),
    [
        ('verifier.environment_mode = "separate"', {}, "environment", False, CLOSED),
        ('verifier.environment_mode = "separate"', {"tests/Dockerfile": ""}, "tests", True, CLOSED),
        ("verifier.environment.cpus = 1", {}, "environment", False, PUBLIC),
        ('verifier.environment.docker_image = "judge"', {"tests/test.sh": None}, "judge", True, PUBLIC),
    ],
)
def test_a_separate_verifier(make, toml, files, image, has_tests, network):
    task = read_task(make(f'environment.network_mode = "no-network"\n{toml}', files), {})
    source = task.verifier_environment.environment.services["main"].image
    assert (source if isinstance(source, str) else source.context.name) == image
    assert (task.tests is None, task.verifier.network, task.agent.network) == (has_tests, network, CLOSED)


def test_what_a_migration_leaves(make):
    compose = """
    services:
      main:
        build: {context: "${CONTEXT_DIR}"}
        image: ${MAIN_IMAGE_NAME}
        environment: ["TEST_DIR=${TEST_DIR}"]
        deploy: {resources: {limits: {cpus: "${CPUS}", memory: "${MEMORY}"}}}
        volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
      side: {image: x, volumes: ["${HOST_AGENT_LOGS_PATH}:/out"]}
    """
    main, side = read_task(folder := make("environment.cpus = 2", {COMPOSE: compose}), {}).environment.services.values()
    volumes = {"/logs/agent": side.volumes["/out"]}
    assert main == Service(Dockerfile(folder / "environment"), env={"TEST_DIR": ""}, cpus=2, volumes=volumes)


def test_internal_networks_close_the_task(make):
    task = read_task(make("", {COMPOSE: "networks: {default: {internal: true}}"}), {})
    assert task.environment.network == task.agent.network == CLOSED


def test_a_folder_of_tasks(make):
    toml = '\ufeffagent.timeout_sec = 5\r\nverifier.env.A = "${USED}"\r\n'
    toml += 'metadata = {difficulty = "easy", tags = ["x"]}'
    text = "\ufeff<!-- CANARY 1 -->\r\n# canary 2\r\n\r\n# Title\r\n# canary 3\r\n"
    folder = make(toml, {"instruction.md": text, "tests/inner/task.toml": ""}, "deep/er/b")
    make(name="a"), make(name=".hidden")
    a, b = load_tasks(folder.parents[2], variables={"USED": "1", "OTHER": "2"})
    assert (a.id, a.variables, a.timeout) == ("a", {}, None)
    assert (b.id, b.description, b.timeout, b.tags) == ("b", "# Title\n# canary 3\n", 5, ("easy", "x"))
    assert (b.folder, b.variables) == (folder, {"USED": "1"})
    assert load_folder(folder, {"USED": "1"}) == [b]
    make(name="b")
    with pytest.raises(InputError, match="two tasks have the id b"):
        load_folder(folder.parents[2], {})


FAULTS = [
    ("environment.gpus = 1", {}, "GPUs"),
    ('environment.tpu = {type = "v4", topology = "2x2"}', {}, "TPUs"),
    ('environment.os = "Windows"', {}, "Windows"),
    ('steps = [{name = "a"}]', {"instruction.md": None}, "steps"),
    ('environment.mcp_servers = [{name = "a"}]', {}, "MCP servers"),
    ('environment.skills_dir = "/skills"', {}, "skills"),
    ("agent.timeout_secs = 5", {}, "did you mean 'timeout_sec'"),
    ("agent.timeout_sec = nan", {}, "agent.timeout_sec"),
    ("agent = 5", {}, "must be a table"),
    ('agent.allowed_hosts = ["a.org"]', {}, "allowlist"),
    ('agent = {network_mode = "allowlist", allowed_hosts = ["https://a.org"]}', {}, "not a host name"),
    ('environment = {memory = "1G", memory_mb = 5}', {}, "disagree"),
    ('verifier = {environment_mode = "shared", environment = {}}', {}, "shared"),
    ('verifier.env.A = "${HOME}"', {}, "--env HOME=VALUE"),
    ('artifacts = ["/a/../b"]', {}, r"'\.\.'"),
    ('verifier.collect = [{command = "x", service = "db"}]', {}, "no service 'db'"),
    ("a = ", {}, "not TOML"),
    ("a = " + "[" * 2000, {}, "nested"),
    ("", {"tests/test.sh": None}, "test.sh is missing"),
    ("", {"instruction.md": "# canary\n"}, "instruction.md is empty"),
    ("", {"environment/Dockerfile": None}, "Dockerfile is missing"),
    ("", {"tests/.harborignore": "x"}, "harborignore"),
    ("", {COMPOSE: "services: {main: {privileged: true}}"}, "privileged"),
    (None, {}, "task.toml: is missing"),
    (None, {"task.yaml": ""}, "harbor task migrate"),
]


def test_every_fault_of_every_task_is_listed(make):
    top = make(name="good").parent
    for number, (toml, files, _) in enumerate(FAULTS):
        make(toml, files, f"t{number:02}")
    with pytest.raises(InputError) as caught:
        load_folder(top, {})
    rows = caught.value.cause.splitlines()[1:]
    for number, (row, (_, _, cause)) in enumerate(zip(rows, FAULTS, strict=True)):
        assert re.match(f"  t{number:02}: .*{cause}", row)
    assert caught.value.hint.startswith("--exclude t00 --exclude t01")


def test_one_fault_hides_no_other(make, tmp_path):
    folder = make('[environment]\ngpus = 1\ncpus = "many"', {COMPOSE: "services: {main: {pid: host}}"})
    (folder / "tests/link").symlink_to(tmp_path)
    with pytest.raises(InputError, match=r"(?s)4 faults.*cpus.*GPUs.*namespaces.*tests/link is a link"):
        read_task(folder, {})


def test_a_key_that_harbor_ignores_gets_a_warning(make, caplog):
    assert load_folder(make("verifier.restart = true"), {})
    assert "[verifier] has an unknown key 'restart'" in caplog.text


def test_folders_that_are_not_harbors(make, tmp_path):
    with pytest.raises(InputError, match="holds no tasks"):
        load_tasks(tmp_path)
    make(None, {"task.yaml": ""})
    with pytest.raises(InputError, match="harbor task migrate -i"):
        load_tasks(tmp_path)


@pytest.fixture
def choose(tmp_path, reference):
    def choose(**values):
        return choose_tasks(tmp_path / "set", RunOptions(repo=reference, out=tmp_path / "run", **values)).tasks

    return choose


def test_a_refused_task_stops_only_a_run_that_takes_it(make, choose):
    make('metadata.tags = ["cpu"]', name="good"), make("environment.gpus = 1", name="needs gpu")
    with pytest.raises(InputError, match="--exclude 'needs gpu'"):
        choose()
    for selection in {"id": ["good"]}, {"tag": ["cpu"]}, {"exclude": ["needs gpu"]}, {"limit": 1}:
        assert [task.id for task in choose(**selection)] == ["good"]


def test_a_task_gets_only_named_variables_and_never_a_key(make, choose, monkeypatch):
    key = "sk-or-" + "k" * 40
    monkeypatch.setenv("OPENROUTER_API_KEY", key)
    monkeypatch.setenv("MINE", "host")
    make('verifier.env = {A = "${MINE:-none}", B = "${OPENROUTER_API_KEY:-}", C = "${COPY:-}"}')
    assert choose()[0].variables == {}
    assert choose(env=["MINE", "OPENROUTER_API_KEY", f"COPY=Bearer {key}"])[0].variables == {"MINE": "host"}
    make('verifier.env.B = "${OPENROUTER_API_KEY}"')
    with pytest.raises(InputError, match="no provider's key enters"):
        choose(env=["OPENROUTER_API_KEY"])


@given(st.dictionaries(st.text(), st.floats(allow_nan=False, allow_infinity=False) | st.booleans()))
def test_json_rewards_win(rewards):
    assert parse_rewards(json.dumps(rewards).encode(), b"0.5") == rewards


def test_rewards_are_floats():
    assert repr(parse_rewards(None, b" 1\r\n")) == repr(parse_rewards(b'{"reward": 1}', None)) == "{'reward': 1.0}"


@pytest.mark.parametrize(
    ("as_json", "as_text", "cause"),
    [
        (None, None, "neither"),
        (b"", b"1", "reward.json is empty"),
        (None, b"pass\x1b", r"not a number: 'pass\\x1b'"),
        (None, b"nan", "not a finite number"),
        (None, b"\xff", "not a number"),
        (b"1", None, "not an object"),
        (b'{"a": "1"}', None, "not a finite number"),
        (b'{"a": 1' + b"0" * 400 + b"}", None, "not a finite number"),
        (b"[" * 100_000, None, "not JSON"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_faulty_rewards(as_json, as_text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_rewards(as_json, as_text)
