import base64
import re
import subprocess
import sys
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.harbor.keys import KnownProvider, ProviderKey, find_keys, routes_for
from orchestrator.harbor.server import server_options
from orchestrator.harbor.substitution import Substitution
from orchestrator.network.gateway_config import call_pattern

KEY, OTHER = "sk-0123456789/abcdef+ghij", "sk-9876543210zyxwvutsrq"
OPENAI = ProviderKey("OPENAI_API_KEY", KEY, "openai", "https://api.openai.com/v1")
PROVIDERS = [
    KnownProvider("openai", ["OPENAI_API_KEY"], ["OPENAI_BASE_URL"], OPENAI.base_url),
    KnownProvider("vertex_ai", ["VERTEXAI_PROJECT"]),
    KnownProvider("cohere", ["COHERE_API_KEY"]),
]


def found(host, given=None, **more):
    return [(key.name, key.value, key.base_url) for key in find_keys(PROVIDERS, host, given or {}, **more)]


def test_only_the_plug_in_s_classes_import_harbor():
    code = "import sys, orchestrator.harbor.trial, orchestrator.harbor.server; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "orchestrator.harbor.keys" in loaded
    assert not {"harbor", "orchestrator.harbor.plugin"} & set(loaded)


def test_a_key_of_the_host_gets_a_route_only_if_it_is_wanted():
    host = {"OPENAI_API_KEY": f"{KEY}\r\n", "AWS_SECRET_ACCESS_KEY": OTHER, "VERTEXAI_PROJECT": "project-1234"}
    assert found(host) == [("OPENAI_API_KEY", KEY, ""), ("AWS_SECRET_ACCESS_KEY", OTHER, "")]
    for wanted in {"connections": [OPENAI]}, {"asked": [KEY]}, {"given": {"COPY": KEY}}:
        assert found(host, **wanted) == [("OPENAI_API_KEY", KEY, OPENAI.base_url), ("AWS_SECRET_ACCESS_KEY", OTHER, "")]


def test_a_given_key_hides_the_host_s_too_and_follows_its_base_url():
    given = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "http://models.test/v1"}
    assert found({"OPENAI_API_KEY": OTHER}, given) == [
        ("OPENAI_API_KEY", KEY, "http://models.test/v1"),
        ("OPENAI_API_KEY-1", OTHER, ""),
    ]


def test_an_agent_s_key_needs_an_endpoint_or_leave_to_go_in():
    host, connections = {"COHERE_API_KEY": KEY}, [ProviderKey("COHERE_API_KEY", KEY, "cohere")]
    with pytest.raises(InputError, match=r"(?s)where to send COHERE_API_KEY.*allow_secret=COHERE_API_KEY"):
        found(host, connections=connections)
    assert found(host, connections=connections, allowed=["COHERE_API_KEY"]) == []
    assert found({}, connections=[ProviderKey("ZAI_API_KEY", KEY, "zai")])[0][2].startswith("https://api.z.ai/")


@pytest.mark.parametrize(
    ("provider", "url", "call", "header"),
    [
        ("openai", "https://api.openai.com/v1", "POST /v1/responses", "Authorization"),
        ("anthropic", "https://api.anthropic.com", "POST /v1/messages?beta=true", "x-api-key"),
        ("openrouter", "https://openrouter.ai/api/v1/", "POST /api/v1/messages", "Authorization"),
        ("deepseek", "https://api.deepseek.com", "POST /chat/completions", "Authorization"),
        ("gemini", "https://g.test", "POST /v1beta/models/gemini-2.5:streamGenerateContent?alt=sse", "x-goog-api-key"),
        ("azure", "https://a.test", "POST /openai/deployments/mine/chat/completions?api-version=1", "api-key"),
    ],
)
def test_a_route_takes_model_calls_and_no_others(provider, url, call, header):
    *marked, last = routes_for([ProviderKey("A_KEY", KEY, provider, url), ProviderKey("UNUSED_KEY", OTHER)])
    assert {route.placeholder for route in marked} == {"placeholder.A_KEY.not-a-key"}
    assert ([*last.headers], last.placeholder) == ([header], "")
    assert re.fullmatch(call_pattern(last.calls), call)
    assert not any(re.fullmatch(call_pattern(last.calls), each) for each in ("POST /v1/files", "GET /api/v1/keys"))


def test_a_key_that_fits_no_header_is_refused_unquoted():
    with pytest.raises(InputError, match=r"^A_KEY cannot go into an HTTP header: it must be one line of ASCII$"):
        routes_for([ProviderKey("A_KEY", "sk-1\nsk-2", "openai", OPENAI.base_url)])


@given(st.text(), st.text())
def test_a_text_loses_its_key_and_nothing_else(before, after):
    def encoded(key):
        return f"echo {base64.b64encode(f'{before}{key}{after}'.encode()).decode()} | base64 -d"

    replaced = Substitution([OPENAI]).text
    assert replaced(before) == before
    for form in KEY, quote(KEY, safe=""):
        assert replaced(f"{before}{form}{after}") == f"{before}{OPENAI.placeholder}{after}"
    assert replaced(encoded(KEY)) == encoded(OPENAI.placeholder)


def test_a_word_that_serves_as_a_key_is_replaced_only_as_one():
    variables = Substitution([ProviderKey("A_KEY", "lm-studio")]).variables
    assert variables({"B_KEY": "lm-studio", "TOOL": "lm-studio"}) == {
        "B_KEY": "placeholder.A_KEY.not-a-key",
        "TOOL": "lm-studio",
    }


def test_files_with_a_key_are_copied_without_it(tmp_path):
    (source := tmp_path / "source/inner").mkdir(parents=True)
    (source / "empty").touch()
    (source / "link").symlink_to("auth")
    files = Substitution([OPENAI]).files
    with files(source.parent, tmp_path) as same:
        assert same == source.parent
    (source / "auth").write_bytes(b"\xff" + KEY.encode())
    (source / "auth").chmod(0o500)
    for given_path, below in (source.parent, "inner/link"), (source / "link", ""):
        with files(given_path, tmp_path) as copy:
            assert (copy / below).read_bytes() == b"\xff" + OPENAI.placeholder.encode()
            assert (copy / below).stat().st_mode & 0o777 == 0o500
        assert not copy.exists()
    assert KEY.encode() in (source / "auth").read_bytes()


@pytest.mark.parametrize(
    ("model", "ours"),
    [("anthropic/claude", "anthropic::claude"), ("openrouter/a/b", "a/b"), ("zai::a/b", "zai::a/b")],
)
def test_harbor_s_model_is_the_server_s_main_one(model, ours):
    options = server_options({"repo": "clone", "set": {"OUROBOROS_MODEL": "other"}}, model)
    assert options.policy.set == {"OUROBOROS_MODEL": ours}
    assert (options.policy.preset, options.selection.server["service_teardown"]) == ("terminal-bench", "keep")


@pytest.mark.parametrize(
    ("given_options", "model", "cause"),
    [
        ({}, None, "no clone was named"),
        ({"repo": "clone", "lanes": 2}, None, "lanes belongs to `orchestrator run`"),
        ({"repo": "clone", "setings": "a"}, None, "did you mean settings"),
        ({"repo": "clone", "server": {"memory_mode": "shared"}}, None, "memory_mode"),
        ({"repo": "clone"}, "gpt", "must be PROVIDER/MODEL"),
    ],
)
def test_bad_arguments_of_the_agent(given_options, model, cause):
    with pytest.raises(InputError, match=cause):
        server_options(given_options, model)
