import os
import re
from textwrap import dedent

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.environment.compose import Refusal, read_compose, read_project
from orchestrator.environment.compose.env_file import parse_env_file
from orchestrator.environment.compose.interpolation import interpolate
from orchestrator.environment.compose.project import MAX_SERVICES
from orchestrator.environment.spec import HealthCheck, Service
from orchestrator.image.dockerfile import Dockerfile


@pytest.fixture
def write_compose(tmp_path):
    def write_files(text, **files):
        for name, content in {"compose.yaml": dedent(text), **files}.items():
            (path := tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        return tmp_path / "task/compose.yaml"

    return write_files


def get_faults(path, **arguments):
    with pytest.raises(Refusal) as caught:
        read_compose(path, {}, **arguments)
    return caught.value.faults


def test_short_and_long_forms(write_compose):
    path = write_compose(
        """
        version: "3"
        x-shared: &shared {restart: no, user: "1000", environment: {MODE: no}}
        services:
          db:
            <<: *shared
            user: postgres
            image: postgres:${VERSION:-16}
            container_name: pg
            ports: [22:22]
            healthcheck: {test: pg_isready -q, interval: 1m30s, timeout: 500ms, retries: 0}
            volumes: [data:/var/db, /scratch, ./init:/init:ro, {type: tmpfs, target: /fast}]
            networks: {default: {aliases: [store]}}
            mem_limit: 1.5g
          app:
            build: {context: app, args: [A=1, GIVEN, ABSENT], target: last}
            command: sh -c 'echo $$HOME'
            env_file: [app/env, {path: absent, required: false}]
            environment: [B=own, GIVEN, ABSENT]
            links: ["db:sql"]
            depends_on: {db: {condition: service_healthy}, debug: {required: false}}
            extra_hosts: ["a.test:192.0.2.1", "b.test=[::1]"]
            tmpfs: /cache:size=100M,noexec
            deploy: {resources: {limits: {cpus: "0.5", memory: ""}}}
          debug: {image: x, profiles: [debug], privileged: true}
        volumes: {data: }
        """,
        **{"app/Dockerfile": "", "app/env": "B=file\nC=file", "init/a.sql": ""},
    )
    db, app = read_compose(path, {"GIVEN": "g"}).values()
    assert db == Service(
        "postgres:16",
        env={"MODE": "no"},
        user="postgres",
        aliases=("pg", "store", "sql"),
        health_check=HealthCheck(("/bin/sh", "-c", "pg_isready -q"), interval=90, timeout=0.5),
        volumes={"/var/db": "data", "/scratch": db.volumes["/scratch"]},
        files={"/init": path.parent / "init"},
        tmpfs=("/fast",),
        memory=3 << 29,
    )
    assert app == Service(
        Dockerfile(path.parent / "app", args={"A": "1", "GIVEN": "g"}, target="last"),
        command=("sh", "-c", "echo $HOME"),
        env={"B": "own", "C": "file", "GIVEN": "g"},
        extra_hosts={"a.test": "192.0.2.1", "b.test": "::1"},
        depends_on={"db": "service_healthy"},
        tmpfs=("/cache",),
        tmpfs_sizes={"/cache": 100 << 20},
        cpus=0.5,
    )


def test_the_file_is_merged_over_the_base(write_compose):
    path = write_compose("services: {main: {image: name, working_dir: /app}, twin: {image: name}}")
    built = Dockerfile(path.parent)
    found = read_compose(path, {}, base={"main": Service(built, cpus=2)})
    assert found == {"main": Service(built, cpus=2, workdir="/app"), "twin": Service(built)}


def test_variables_never_come_from_the_host(write_compose, monkeypatch):
    monkeypatch.setenv("SECRET", "host")
    path = write_compose(
        "services: {a: {image: '$IMAGE:$TAG', environment: [SECRET]}}", **{".env": "IMAGE=i\nTAG=stored"}
    )
    assert read_compose(path, {"TAG": "given"}) == {"a": Service("i:given")}
    assert get_faults(write_compose("services: {a: {image: '${SECRET}'}}")) == (
        "services.a.image: needs the variable SECRET; give it with --env SECRET=VALUE",
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A ${A} $$A $ 5$", "a a $A $ 5$"),
        ("${EMPTY:-d}|${EMPTY-d}|${NONE-d}", "d||d"),
        ("${A:+x}|${EMPTY:+x}|${EMPTY+x}|${NONE+x}", "x||x|"),
        ("${NONE:-${OTHER:-$A}}}", "a}"),
        ('${NONE:-{"k": 1}}', '{"k": 1}'),
        ("${A:?why}${A:-$NONE}", "aa"),
    ],
)
def test_interpolation(text, expected):
    assert interpolate(text, {"A": "a", "EMPTY": ""}.get) == expected


@given(st.text("$a{}:-?+ "))
def test_doubled_dollars_keep_any_text(text):
    assert interpolate(text.replace("$", "$$"), {}.get) == text


def test_env_files():
    text = "# note\nexport A = 1 # one\nB='$A\n#'\nC=\"$A\\n\\$\" # c\nD=\nGIVEN\nABSENT\nE=a#b"
    expected = {"A": "1", "B": "$A\n#", "C": "1\n$", "D": "", "GIVEN": "g", "E": "a#b"}
    assert parse_env_file(text, {"GIVEN": "g"}) == expected
    with pytest.raises(ValueError, match="line 2"):
        parse_env_file("A=1\nB='open", {})


REFUSED = {
    "privileged: true": "privileged",
    "cap_add: [CHOWN, cap_sys_admin]": r"capabilities .*\('SYS_ADMIN'\)",
    "devices: [/dev/kvm]": "devices",
    "gpus: all": "GPUs",
    "deploy: {resources: {reservations: {devices: [{count: 1}]}}}": "GPUs",
    "volumes: ['/etc:/host']": "host mounts",
    "volumes: ['~/x:/host']": "host mounts",
    "volumes: [{type: bind, source: ./link, target: /host}]": "host mounts",
    "volumes: ['/var/run/docker.sock:/var/run/docker.sock']": "engine's socket",
    "network_mode: host": "host's network",
    "pid: host": "namespaces",
    "ipc: host": "namespaces",
    "extra_hosts: ['h:host-gateway']": "the host",
    "build: ..": "outside the task's directory",
    "build: {dockerfile: link/x}": "outside the task's directory",
    "build: https://example.org/x.git": "remote",
    "env_file: ../x": "outside the task's directory",
    "platform: windows/amd64": "Windows",
    "platform: linux/mips": "emulating",
    "enviroment: {}": "did you mean 'environment'",
    'hostname: "a\\nb"': "not a name",
    "depends_on: [nobody]": "'nobody'",
    "restart: always": "restart: restarting",
    "tty: true": "tty: a terminal",
    "pids_limit: 10": "pids_limit: a process limit",
    "pull_policy: always": "pull_policy: pulling",
    "mem_limit: 1g, memswap_limit: 2g": "swap",
    "tmpfs: '/x:exec'": "tmpfs option 'exec'",
    "volumes: ['v:/x:nocopy']": "mount option 'nocopy'",
    "volumes: [{type: tmpfs, target: /x, tmpfs: {mode: 700}}]": "tmpfs.mode",
    "volumes: [{type: bind, source: ./absent, target: /x, bind: {create_host_path: false}}]": "is missing",
    "deploy: {resources: {limits: {memroy: 1g}}}": "limits: unknown key 'memroy'; did you mean 'memory'",
    "is_default: true": "unknown key 'is_default'",
    "networks: {default: {ipv4_address: 192.0.2.2}}": "fixed addresses",
}


@pytest.mark.parametrize("offset", range(0, len(REFUSED), MAX_SERVICES))
def test_every_refusal_is_named_at_once(write_compose, tmp_path, offset):
    lines = list(REFUSED)[offset : offset + MAX_SERVICES]
    services = "".join(f"  s{index}: {{image: x, {line}}}\n" for index, line in enumerate(lines))
    path = write_compose(f"services:\n{services}")
    os.symlink(tmp_path, path.parent / "link")
    faults = get_faults(path)
    assert len(faults) == len(lines)
    for index, line in enumerate(lines):
        assert any(re.match(rf"services\.s{index}\b.*{REFUSED[line]}", fault) for fault in faults), line


@pytest.mark.parametrize(
    ("a", "b", "rest", "cause"),
    [
        ("depends_on: [b]", "links: [a]", "", "cycle"),
        ("networks: [n]", "", "networks: {n: }", "keeping a and b apart"),
        ("networks: [n]", "networks: [n, default]", "networks: {n: {internal: true}}", "keeping a from the internet"),
        ("", "", "networks: {default: {external: true}}", "host's networks"),
        ("", "", "volumes: {v: {driver_opts: {o: bind, device: /}}}", "host mounts"),
        ("volumes: ['.:/x']", "volumes: ['.:/y:ro']", "", "b would not see"),
        ("volumes: ['v:/x:ro']", "", "", "read-only"),
        ("", "", "volumes: {v: {name: same}, w: {name: same}}", "sharing the name 'same'"),
        ("", "", "include: [other.yaml]", "include"),
    ],
)
def test_faults_between_services(write_compose, a, b, rest, cause):
    (fault,) = get_faults(write_compose(f"services: {{a: {{image: x, {a}}}, b: {{image: x, {b}}}}}\n{rest}"))
    assert cause in fault


def test_the_main_service_and_internal_networks_as_inspect_writes_them(write_compose):
    text = "services: {a: {image: x, x-local: true}, default: {image: x}%s}\nnetworks: {default: {internal: %s}}"
    project = read_project(write_compose(text % ("", "true")), {})
    assert (project.main, project.is_offline) == ("default", True)
    project = read_project(write_compose(text % (", b: {image: x, x-default: true, network_mode: none}", "false")), {})
    assert (project.main, project.is_offline, project.services["b"].has_network) == ("b", False, False)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BOMB, "expands past"),
        ("a: &a [*a]", "nested"),
        ("- " * 5000, "nested"),
        ("#" * 300_000, "over the limit"),
        ("services: {a: {}, a: {}}", "given twice"),
        ("services: !!python/object:os.system x", "unknown tag"),
        ("services: [", "not YAML: line 1"),
        ("services: {a: {image: '" + "${A:-" * 99 + "}" * 99 + "'}}", "nested"),
        ("", "no services"),
        ("services: {a: text}", "services.a: expected a mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files(write_compose, text, cause):
    assert cause in get_faults(write_compose(text))[0]


def test_a_file_saved_on_windows(write_compose):
    (path := write_compose("")).write_bytes("\ufeffservices:\r\n  a:\r\n    image: x\r\n".encode())
    assert read_compose(path, {}) == {"a": Service("x")}


KEYS = """image build command env_file environment healthcheck depends_on links networks volumes tmpfs deploy test args
extra_hosts resources limits cpus condition aliases type source target context profiles platform cap_add path""".split()  # noqa: SIM905
VALUES = st.recursive(
    st.sampled_from([None, "", "a", "1", "true", ".", "/x", "a:/x", "'", "${", "bind", "CMD", "x" * 300]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*KEYS, "a"]), inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=4), VALUES)
def test_any_shape_is_read_or_refused(tmp_path_factory, service, networks):
    path = tmp_path_factory.getbasetemp() / "any-compose.yaml"
    path.write_text(yaml.safe_dump({"services": {"a": {"image": "x", **service}}, "networks": networks}))
    try:
        assert read_compose(path, {})["a"].image
    except Refusal as refusal:
        assert refusal.faults
