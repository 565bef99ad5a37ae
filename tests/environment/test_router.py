"""The router's answers, with no container."""

from unittest.mock import Mock

from orchestrator.environment import router
from orchestrator.options import SandboxOptions


def test_name_limit_is_reported_and_spares_known_names_and_the_model(monkeypatch):
    monkeypatch.setattr(router, "_MAX_NAMES", 1)
    hosts = dict.fromkeys(["one.test", "two.test"], "127.0.0.1:1")
    instance = router.Router({}, SandboxOptions(egress="open", connect_to=hosts).network, None)
    instance.routes = {("model.test", 443): "/gateway.sock"}

    def resolve_name(name):
        stream = Mock()
        instance.serve("main", stream, {"do": "resolve", "name": name})
        return stream.tell.call_args.kwargs

    assert resolve_name("one.test") == {"address": "198.18.0.1"}
    assert instance.get_breaches(0) == {}
    assert resolve_name("two.test") == {"failed": True}
    assert resolve_name("one.test") == {"address": "198.18.0.1"}
    assert resolve_name("model.test") == {"address": "198.18.0.2"}
    assert instance.get_breaches(0) == {"names": "a DNS query failed at the limit of 65,000 host names"}
