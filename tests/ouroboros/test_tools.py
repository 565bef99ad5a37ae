"""The agent is offered no tool that could only fail."""

import pytest

from orchestrator.image.build import top_layer
from orchestrator.image.clone.source import open_source
from orchestrator.ouroboros.api.client import RunningServer, tools_to_turn_off
from orchestrator.ouroboros.boot.inputs import LAYOUT
from orchestrator.ouroboros.options import Options
from orchestrator.ouroboros.server import IsolatedServer


@pytest.mark.parametrize("may_search", [False, True])
def test_p3_a_browser_turns_the_tools_on_whatever_the_network(may_search):
    off = tools_to_turn_off({"browser": True, "egress": {"web_search": may_search}})
    assert off == ([] if may_search else ["web_search", "youtube_transcript"])


@pytest.mark.parametrize(("version", "off"), [("6.102.0", ["verify_and_record"]), ("7.0.0", [])])
def test_the_tool_that_gigachat_rejects_is_off(version, off):
    plan = Options(set={"OUROBOROS_MODEL": "gigachat::GigaChat", "GIGACHAT_CREDENTIALS": "c" * 20}).policy.plan(None)
    assert tools_to_turn_off({"browser": True, "grants": plan.grants, "runtime_version": version}) == off


def test_p3_without_a_browser_the_tools_are_off_even_if_the_web_is_open(reference, settings_file, options, monkeypatch):
    bodies = []
    monkeypatch.setattr(RunningServer, "create", lambda _, body: bodies.append(body))
    with IsolatedServer(reference, None, settings_file, options=options.replace(web_search=True)) as server:
        server.submit("Look.", disabled_tools=["own"])
    assert bodies[0]["disabled_tools"] == ["own", "browse_page", "browser_action"]


def test_p3_the_browser_is_a_layer_on_the_same_dependencies(reference, options):
    with open_source(reference) as source:
        plain, browsing = (
            top_layer(source, LAYOUT, each.build, each.state).ancestry
            for each in (options, options.replace(browser=True))
        )
    assert [layer.kind for layer in browsing] == ["base", "dependencies", "browser", "repo"]
    assert plain[1].tag == browsing[1].tag and plain[-1].tag != browsing[-1].tag
