"""Every name, command and flag that the manual of 0.1.0 shows. Users' code has them, so nothing leaves these lists."""

import inspect
import pkgutil
import shlex
import subprocess
import sys
from importlib.metadata import entry_points

import click
import pytest

from orchestrator import IsolatedServer, Options, RunOptions
from orchestrator.demo import ScriptedModel

# Under each module or class, what it has.
NAMES = {
    "orchestrator": """
        IsolatedServer Options Pool RunOptions Sandbox Snapshot Spec Task absorbed_cycles_done build_image
        build_isolated_settings isolated_credential_grants run seed_owner_state write_reports
        OrchestratorError InputError SettingsError SourceError DataRootError TaskRefused InfrastructureError
        EngineError BuildError SandboxError SandboxDied SandboxUnreachable NotReady LimitExceeded LimitReached
        RuntimeAttestationRefused""",
    "orchestrator.batch.events": "AttemptEnded LaneChanged Notice RunEnded RunStarted",
    "orchestrator.batch.records": "Attempt Evidence Manifest Mode Outcome read_attempts read_manifest",
    "orchestrator.batch.report": "write_reports",
    "orchestrator.batch.tasks": "load_tasks select",
    "orchestrator.demo": "ScriptedModel commit echo reference_clone say script shell write",
    "orchestrator.ouroboros.policy.providers": "Provider",
    "orchestrator:IsolatedServer": """
        __enter__ attach audit base_url cancel_task check current_sha detach exec export_bundle head hurry_task logs
        name port prepare request sibling snapshot start stop submit wait_for_absorb wait_for_health wait_task""",
    "orchestrator:Pool": "__enter__ acquire close lease ready release wait_until_full",
    "orchestrator:Sandbox": "__enter__ audit base_url check copy_in exec logs request snapshot start stop",
    "orchestrator:Snapshot": "all export export_bundle export_patch import_file open remove",
}
# Under each callable, its parameters. Those before a `*` may also be given by position, in this order.
PARAMETERS = {
    "orchestrator:IsolatedServer": """
        clone data_root settings_path * env settings_authoritative_env expected_settings_sha256 options""",
    "orchestrator:IsolatedServer.cancel_task": "* cascade stop_policy",
    "orchestrator:IsolatedServer.exec": "command * cwd timeout",
    "orchestrator:IsolatedServer.logs": "* tail",
    "orchestrator:IsolatedServer.request": "method path json *",
    "orchestrator:IsolatedServer.sibling": "data_root *",
    "orchestrator:IsolatedServer.snapshot": "name * folder",
    "orchestrator:IsolatedServer.start": "ready_timeout *",
    "orchestrator:IsolatedServer.submit": "description * workspace_root memory_mode timeout_sec",
    "orchestrator:IsolatedServer.wait_for_absorb": "prev_sha prev_absorbed * idle_polls",
    "orchestrator:IsolatedServer.wait_task": "* timeout",
    "orchestrator:Pool": "* size total limit ready_timeout",
    "orchestrator:Pool.acquire": "timeout *",
    "orchestrator:Pool.lease": "timeout *",
    "orchestrator:Pool.wait_until_full": "timeout *",
    "orchestrator:Sandbox": "spec * snapshot",
    "orchestrator:Spec": "command port * image env files data_root routes ready_path not_ready",
    "orchestrator.batch.report:write_reports": "* before",
    "orchestrator.batch.tasks:select": "* tags limit",
    "orchestrator.demo:ScriptedModel": "* playbook objective delay down cost tls_hosts",
    "orchestrator.demo:ScriptedModel.settings": "* evolve model",
    "orchestrator.demo:say": "text * after",
}
SERVER_OPTIONS = """
    snapshot untracked from_live set env pass_env allow_secret base_image gateway_base_image packages
    memory cpus pids disk log_size ttl waive_limit runtime egress allow_host forward_port proxy ca_file connect_to home
    log_dir quiet"""
RUN_OPTIONS = """
    repo settings out mode held_out lanes id tag limit repeat timeout grace setup_timeout check_timeout evolve_timeout
    retries max_errors max_cost price cost_wait cluster lease"""
SERVER_FLAGS = """
    --repo ouroboros --snapshot gen1 --untracked include --settings s.json --from-live live.json --set A=b --env A
    --pass-env 'A_*' --allow-secret A --base-image a --gateway-base-image a --packages jq --memory 2g --cpus 1
    --pids 100 --disk 1g --log-size 1m --ttl 1h --waive-limit memory --runtime runsc --egress open --allow-host pypi
    --forward-port 8000 --proxy http://proxy.test:3128 --ca-file ca.pem --connect-to a.test=127.0.0.1:8443
    --home home --log-dir logs --quiet"""
RUN_FLAGS = """
    --out run --mode evolve --held-out test.jsonl --lanes 8 --id a --tag easy --limit 2 --repeat 3 --timeout 30m
    --grace 2m --setup-timeout 10m --check-timeout 10m --evolve-timeout 1h --retries 2 --max-errors 5 --max-cost 50
    --price 'a::b-*=3/15/0.3/3.75' --cost-wait 30s --cluster tcp://127.0.0.1:8786 --lease 30s"""
COMMANDS = [
    "--config config.toml demo",
    "doctor --runtime runsc --waive-limit memory --waive-limit cpus --json",
    f"plan --json {SERVER_FLAGS}",
    f"run tasks.jsonl {RUN_FLAGS} {SERVER_FLAGS}",
    "run tasks.jsonl --mode fresh",
    "run tasks.jsonl --mode shared",
    "report first",
    "report first second --json --out public",
    f"up --json --data-root data --ready-timeout 60 {SERVER_FLAGS}",
    "ls --json",
    "submit NAME 'Fix the bug' --workspace project --wait",
    "wait NAME TASK",
    "cancel NAME TASK",
    "hurry NAME TASK",
    "exec NAME -- git log -1 --oneline",
    "logs NAME --tail 5 --audit",
    "down NAME --bundle evolved.bundle",
    "down --all",
    "gc",
    "snapshot NAME --name gen1 --folder kept",
    "snapshot save NAME --name gen1 --folder kept",
    "snapshot save --data-root data --repo ouroboros --settings s.json",
    "snapshot ls --folder kept",
    "snapshot rm one two",
    "snapshot export NAME FILE",
    "snapshot import FILE --name gen1 --folder kept",
    "snapshot bundle NAME FILE",
    "snapshot patch NAME FILE",
    "image bootstrap",
    "image build --repo ouroboros",
    "image ls",
    "image save images.tar --repo ouroboros",
    "image load images.tar --if-exists",
    "image push registry.test/team/sandboxes --repo ouroboros",
    "image pull registry.test/team/sandboxes --repo ouroboros",
    "image prune --days 7",
    "image prune --all",
]


@pytest.mark.parametrize("owner", NAMES)
def test_names_import(owner):
    found = pkgutil.resolve_name(owner)
    assert [name for name in NAMES[owner].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_keep_their_names_and_places(name):
    positional, by_keyword = map(str.split, PARAMETERS[name].split("*"))
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    in_order = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "self"]
    assert in_order[: len(positional)] == positional
    assert set(by_keyword) <= {each.name for each in parameters}


def test_options_keep_their_names():
    assert {*SERVER_OPTIONS.split(), "providers"} <= set(Options.model_fields)
    assert {*SERVER_OPTIONS.split(), "providers", *RUN_OPTIONS.split()} <= set(RunOptions.model_fields)


def test_objects_keep_their_attributes(reference, tmp_path):
    server = IsolatedServer(reference, tmp_path / "data")
    assert (server.data_root, server.base_url, server.attestation) == (tmp_path / "data", "", {})
    with ScriptedModel(tls_hosts=["a.test"]) as model:
        assert (list(model.connect_to), model.ca_file.is_file(), model.calls) == (["a.test"], True, [])


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: "-".join(line.split()[:4]))
def test_commands_parse(line, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    # Set, so that it is put back after `--config` has changed it.
    monkeypatch.setenv("ORCHESTRATOR_CONFIG", "config.toml")
    (tmp_path / "config.toml").touch()
    reached, invoke = [], click.Command.invoke

    def only_parse(command, context):
        return invoke(command, context) if isinstance(command, click.Group) else reached.append(command.name)

    monkeypatch.setattr(click.Command, "invoke", only_parse)
    (program,) = entry_points(group="console_scripts", name="orchestrator")
    program.load()(shlex.split(line), standalone_mode=False)
    assert len(reached) == 1


def test_the_pytest_plugin_keeps_its_flags_keys_and_fixtures(tmp_path):
    names = "repo", "settings", "snapshot", "pool_size"
    (tmp_path / "pytest.ini").write_text("[pytest]\n" + "".join(f"orchestrator_{name} = 1\n" for name in names))
    flags = [f"--orchestrator-{name.replace('_', '-')}=1" for name in names]
    command = [sys.executable, "-m", "pytest", "--strict-config", "--fixtures", *flags]
    listed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
    fixtures = {"fresh_server", "shared_server", "orchestrator_pool", "orchestrator_options", "orchestrator_factory"}
    assert fixtures <= set(listed)
