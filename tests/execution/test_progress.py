import io
import signal
import time

import pytest

import jaxreg
from jaxreg.execution import threads
from jaxreg.progress import progress


@pytest.mark.parametrize("terminal", [True, False])
def test_one_bar_shows_on_a_terminal(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("jaxreg.progress.PATIENCE", 0.01)
    with progress(12):
        for _ in range(2):
            threads.walk(lambda begin: time.sleep(0.12), 6, 6, 1)
    assert ("12/12" in screen.getvalue()) == terminal
    assert "/6" not in screen.getvalue()


def test_ctrl_c_leaves_the_other_tiles_undone(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    begun, solve = [], jaxreg.execution.batches.Batch._solve

    def interrupted(*arguments):
        begun.append(None)
        if len(begun) == 3:
            signal.raise_signal(signal.SIGINT)
        return solve(*arguments)

    monkeypatch.setattr("jaxreg.execution.batches.Batch._solve", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jaxreg.bootstrap(jaxreg.Model(), range(120), range(120), n_resamples=1024 * 500)
    assert len(begun) < 100
