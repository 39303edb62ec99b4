"""One progress bar for a long call, however many batches it makes."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

PATIENCE = 2.0  # seconds before the bar shows

_advance: ContextVar[Callable[[int], object] | None] = ContextVar("advance", default=None)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each number of fits done. Inside another bar, that one advances."""
    watched = "ipykernel" in sys.modules or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())
    if (outer := _advance.get()) or not watched:
        yield outer or (lambda count: None)
        return
    from tqdm import tqdm  # slow to import

    with tqdm(total=total, unit=" fits", delay=PATIENCE, leave=False) as bar:
        token = _advance.set(bar.update)
        try:
            yield bar.update
        finally:
            _advance.reset(token)
