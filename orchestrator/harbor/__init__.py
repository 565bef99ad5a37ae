"""Harbor's `--env orchestrator.harbor:Environment` and `--agent orchestrator.harbor:Ouroboros`.

Only `plugin/` imports Harbor, and only when one of those names is asked for.
"""

from importlib import import_module

_CLASSES = {"Environment": ("environment", "OrchestratorEnvironment"), "Ouroboros": ("agent", "MountedOuroboros")}


def __getattr__(name: str) -> object:
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, kind = _CLASSES[name]
    return getattr(import_module(f"{__name__}.plugin.{module}"), kind)
