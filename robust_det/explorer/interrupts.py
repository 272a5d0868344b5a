"""Stops an attack that runs in the explorer's thread when Jupyter's kernel is interrupted."""

import signal
import threading
from functools import cache
from weakref import WeakSet

from IPython import get_ipython
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

_STOP_EVENTS: WeakSet[threading.Event] = WeakSet()


def stop_event() -> threading.Event:
    """Return an event that an interrupt sets, and that the next call of this function sets too.

    A cell that is run again replaces its explorer, whose attack would otherwise go on unseen.
    """
    _stop_all()
    _STOP_EVENTS.add(event := threading.Event())
    if (shell := get_ipython()) is not None and hasattr(shell, "kernel"):
        _listen(shell)
    return event


def _stop_all(*_: object) -> None:
    for event in list(_STOP_EVENTS):
        event.set()


@cache
def _listen(shell: InteractiveShell) -> None:
    def after_cell(result: ExecutionResult | None) -> None:
        if result is not None and isinstance(result.error_in_exec, KeyboardInterrupt):
            _stop_all()

    shell.events.register("post_run_cell", after_cell)
    # Between cells the kernel restores this handler, which by default ignores an interrupt.
    if getattr(shell.kernel, "saved_sigint_handler", None) is signal.SIG_IGN:
        shell.kernel.saved_sigint_handler = _stop_all
