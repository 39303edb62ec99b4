"""Stopping the worker threads of a call that was interrupted. Only the main thread hears Ctrl-C."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar

scope: ContextVar[threading.Event | None] = ContextVar("scope", default=None)
"""The threads of one call share this event, which is set when the call ends."""


@contextlib.contextmanager
def cancel_scope() -> Iterator[None]:
    """Cancel, on exit, the threads that run in a copy of this context. A nested scope joins the outer one."""
    if scope.get() is not None:
        yield
        return
    token = scope.set(ended := threading.Event())
    try:
        yield
    finally:
        ended.set()
        scope.reset(token)


def checkpoint() -> None:
    """Raise if this thread's call has ended. A long loop that may run in a worker thread calls this at each step."""
    if (ended := scope.get()) is not None and ended.is_set():
        raise CancelledError
