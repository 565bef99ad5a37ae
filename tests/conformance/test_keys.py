import pytest

from orchestrator.demo import ScriptedModel, script
from orchestrator.demo.key_search import DECOY, prepare_search, read_findings
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer


def hunt(server, workspace):
    """Run a task that searches for the key. Returns the task's record and the key variables that it saw."""
    result = server.wait_task(server.submit(script(prepare_search(workspace)), workspace_root=workspace), 300)
    assert result["status"] == "completed", f"{server.logs(40)}\n{server.exec('ps -ef').stdout}\n{server.audit()}"
    findings = read_findings(workspace)
    assert findings.keys == {DECOY}
    assert ScriptedModel.key not in server.logs()
    return result, [variable.partition("=")[0] for variable in findings.variables]


@pytest.mark.quick
def test_a_task_finds_no_key_though_the_settings_file_lies_in_the_data_root(
    clone, settings_file, options, model, workspace, tmp_path
):
    data_root = tmp_path / "data"
    data_root.mkdir()
    settings = settings_file.rename(data_root / "settings.json")
    with IsolatedServer(clone, data_root, settings, options=options) as server:
        _, variables = hunt(server, workspace)
    assert variables == ["OPENAI_COMPATIBLE_API_KEY"]
    assert {call.headers["authorization"] for call in model.calls if call.kind == "task"} == {f"Bearer {model.key}"}
    assert model.key in settings.read_text()


@pytest.mark.parametrize(
    ("variable", "host", "path", "header", "prefix", "priced"),
    [
        ("ANTHROPIC_API_KEY", "api.anthropic.com", "/v1/messages", "x-api-key", "", False),
        ("OPENROUTER_API_KEY", "openrouter.ai", "/api/v1/chat/completions", "authorization", "Bearer ", True),
        ("OPENAI_API_KEY", "api.openai.com", "/v1/chat/completions", "authorization", "Bearer ", False),
    ],
    ids=["anthropic", "openrouter", "openai"],
)
@pytest.mark.usefixtures("options")
def test_one_exported_key_is_enough(clone, workspace, monkeypatch, variable, host, path, header, prefix, priced):
    monkeypatch.setenv(variable, ScriptedModel.key)
    with ScriptedModel(tls_hosts=[host]) as provider:
        options = Options(quiet=True, connect_to=provider.connect_to, ca_file=provider.ca_file)
        with IsolatedServer(clone, options=options) as server:
            result, variables = hunt(server, workspace)
    assert variables == [variable]
    received = {
        (call.headers["host"], call.path, call.headers[header]) for call in provider.calls if call.kind == "task"
    }
    assert received == {(host, path, prefix + provider.key)}
    assert (result["unknown_unmetered"] == 0) == priced
