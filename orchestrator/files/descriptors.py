"""Descriptors that must close when this process dies, whatever children it has forked."""

import os
import threading

_descriptors: set[int] = set()
# Held across a fork, so that the child sees a set that no thread is changing.
_lock = threading.Lock()


def keep_from_children(descriptor: int) -> int:
    with _lock:
        _descriptors.add(descriptor)
    return descriptor


def close(descriptor: int) -> None:
    with _lock:
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _release_in_child() -> None:
    # The numbers stay taken, because objects that the child inherited still mean to close them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in _descriptors:
        os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)
    _descriptors.clear()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_release_in_child)
