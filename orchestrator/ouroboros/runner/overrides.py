"""Refuses a driver's customization of upstream's runner that would have no effect on a sandbox."""

from orchestrator.errors import InputError

_PORT_HINT = "remove it: the engine picks the published port, which server.port has after start()"
_READINESS_HINT = "remove it: `with cancel_on(event):` interrupts start()"
_HINTS_BY_ATTRIBUTE = {
    "_env": "give the variables as env={NAME: VALUE}",
    "_state": _READINESS_HINT,
    "_wait_ready": _READINESS_HINT,
    "_patch_settings_ports": _PORT_HINT,
    "host_service_port": _PORT_HINT,
}


def refuse_unused_overrides(server: object) -> None:
    """Raise `InputError` if a subclass or an assignment gave `server` an attribute that only upstream's class reads."""
    for attribute, hint in _HINTS_BY_ATTRIBUTE.items():
        if hasattr(server, attribute):
            raise InputError(f"{type(server).__name__}.{attribute} has no effect on a server in a sandbox", hint=hint)
