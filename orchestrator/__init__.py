"""Throwaway Ouroboros servers in sealed containers."""

from functools import cache

from orchestrator.errors import require_posix


@cache
def _parse_stub():
    """Return lazy_loader's `__getattr__`, `__dir__` and `__all__` for the names in `__init__.pyi`.

    Each name loads on first use, so that `--help` and pytest do not wait for the Docker SDK.
    """
    import lazy_loader

    return lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    _, list_names, _ = _parse_stub()
    return list_names()


def __getattr__(name: str) -> object:
    load_attribute, _, public_names = _parse_stub()
    if name == "__all__":
        return public_names
    if name in public_names:
        require_posix()
    return load_attribute(name)
