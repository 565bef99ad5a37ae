"""What the plug-in does for a trial, called as its classes for Harbor call it."""

import json
import logging
import shlex

import pytest

from orchestrator.agent import Ending
from orchestrator.batch.attempt.fairness import Fairness
from orchestrator.demo import ScriptedModel, script, write
from orchestrator.errors import InputError
from orchestrator.harbor.keys import ProviderKey, other_secrets
from orchestrator.harbor.server import TrialServer, server_options
from orchestrator.harbor.trial import TrialEnvironment, TrialKeys
from orchestrator.image.build import build_image

LOG = logging.getLogger(__name__)
UNUSED = ProviderKey("OTHER_API_KEY", "sk-unused-0123456789")
CALL = """
import os, sys, urllib.error, urllib.request
body = b'{"model": "scripted", "messages": [{"role": "user", "content": "Hello"}]}'
try:
    print(urllib.request.urlopen(urllib.request.Request(sys.argv[1], body, {sys.argv[2]: os.environ["A_KEY"]})).status)
except urllib.error.HTTPError as error:
    print(error.code)
"""


@pytest.fixture
def start(options, tmp_path):
    started = []

    def start(keys, env=None, server=None, **more):
        started.append(trial := TrialEnvironment(options.replace(**more), keys, LOG))
        table = {"docker_image": build_image(None, options).tag, "workdir": "/app", "env": env, "mcp_servers": [{}]}
        trial.start(trial.read(tmp_path, tmp_path / "environment", table | {"network_mode": "no-network"}), server)
        return trial

    yield start
    for trial in started:
        trial.stop()


def test_an_agent_reaches_its_model_with_a_placeholder_until_its_phase_ends(start, tmp_path, caplog):
    with ScriptedModel(tls_hosts=["models.test"]) as model:
        key = ProviderKey("A_KEY", model.key, "anthropic", "https://models.test")
        keys = TrialKeys([key, UNUSED])
        trial = start(keys, {"AT_START": model.key}, connect_to=model.connect_to, ca_file=model.ca_file)
        (tmp_path / "auth").write_text(f"{model.key} {UNUSED.value}\n")
        trial.upload(tmp_path / "auth", "/app")
        shown = trial.exec(f"echo $AT_START $GIVEN {model.key}; cat auth >&2", env={"GIVEN": model.key}).stdout
        assert shown.split() == [key.placeholder] * 4 + [UNUSED.placeholder]
        assert "OTHER_API_KEY was replaced by a placeholder that has no route" in caplog.text

        def call(header):
            command = shlex.join(["python3", "-c", CALL, "https://models.test/v1/messages", header])
            trust = {"SSL_CERT_FILE": "/.orchestrator/files/ca.pem"} if header == "late" else {}
            return trial.exec(command, user="nobody", env={"A_KEY": model.key, **trust}).stdout.strip()

        assert [call("x-api-key"), call("Authorization")] == ["200", "200"]
        assert [each.headers.get("x-api-key") for each in model.calls] == [model.key, None]
        assert model.calls[1].headers["authorization"] == f"Bearer {model.key}"
        trial.set_model_access(False)
        assert (call("late"), len(model.calls)) == ("402", 2)
        trial.set_model_access(True)
        assert call("x-api-key") == "200"


def test_a_secret_with_no_route_is_refused_and_no_link_leads_harbor_out(start, tmp_path):
    secret = "vendor-0123456789"
    trial = start(TrialKeys([], other_secrets({"VENDOR_API_KEY": secret, "ALLOWED_TOKEN": "two-2222"}, ["two-2222"])))
    assert trial.inner.gateway is None
    (tmp_path / "login").write_text(secret)
    for hand_over in (
        lambda: trial.exec("true", env={"RENAMED": secret}),
        lambda: trial.exec(f"login {secret}"),
        lambda: trial.upload(tmp_path / "login", "/app"),
    ):
        with pytest.raises(InputError, match="allow_secret=VENDOR_API_KEY"):
            hand_over()
    links = f"ln -s {tmp_path}/outside out; ln -s .. up; ln -s up/outside through; ln -s log in"
    trial.exec(f"cd /logs/agent; echo $ALLOWED_TOKEN >log; {links}", user="nobody", env={"ALLOWED_TOKEN": "two-2222"})
    trial.download("/logs/agent/.", tmp_path / "logs")
    kept = {path.name: path.read_text() for path in (tmp_path / "logs").iterdir()}
    assert kept == {"log": "two-2222\n", "in": "two-2222\n"}


def test_a_mounted_server_leaves_its_work_a_trajectory_and_its_cost(start, reference, settings_file, tmp_path):
    server = TrialServer(server_options({"repo": reference, "settings": settings_file, "quiet": True}))
    trial = start(TrialKeys(), server=server.start)

    assert server.work(script(write("made", "yes")), 60, "trial").fairness is Fairness.COUNTS

    assert (server.result.ending, trial.exec("cat made").stdout) == (Ending.ANSWERED, "yes")
    (planted := tmp_path / "logs/trajectory.json/inner").mkdir(parents=True)
    server.save(tmp_path / "logs")
    trajectory = json.loads(planted.parent.read_text())
    assert trajectory["session_id"] == "trial"
    assert trajectory["final_metrics"]["total_cost_usd"] == pytest.approx(0.001 * len(server.result.calls))
    assert len((tmp_path / "logs/calls.jsonl").read_text().splitlines()) == len(server.result.calls) > 1
