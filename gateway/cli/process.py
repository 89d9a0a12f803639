"""Setting up the process that carries traffic: its event loop, its limits and its signals."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

if sys.platform != "win32":
    import resource

    _INHERITED_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)


def run[Result](main: Coroutine[Any, Any, Result]) -> Result:
    try:
        from uvloop import new_event_loop
    except ImportError:  # uvloop does not run on Windows.
        from asyncio import new_event_loop  # type: ignore[assignment]
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(main)


def raise_descriptor_limit() -> int:
    """Returns how many files this process may now have open."""
    if sys.platform == "win32":
        return 16_384
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 1_048_576, 10_240):  # macOS reports "unlimited", but refuses that value.
        with suppress(ValueError, OSError):
            if wanted >= soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft


@contextmanager
def inherited_descriptor_limit() -> Iterator[None]:
    """A process that is started within this gets the limit that we were started with."""
    if sys.platform == "win32":
        yield
        return
    raised = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, _INHERITED_LIMITS)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, raised)


def tune_for_traffic() -> None:
    """Keep the garbage collector and the list-parsing thread from holding up requests."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000, 2, 200)
    sys.setswitchinterval(0.0002)


def on_signals(stop: Callable[[bool], None], reload: Callable[[], None]) -> None:
    """The first SIGTERM or Ctrl-C calls `stop`, with True for Ctrl-C. A second exits at once."""
    loop, stopping = asyncio.get_running_loop(), False

    def stop_once(number: int, frame: object) -> None:
        nonlocal stopping
        if stopping:
            os._exit(128 + number)
        stopping = True
        loop.call_soon_threadsafe(stop, number == signal.SIGINT)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop_once)
    if sys.platform != "win32":
        loop.add_signal_handler(signal.SIGHUP, reload)


def exit_like(returncode: int) -> NoReturn:
    """End as a child did. A shell leaves its loop at Ctrl-C only if its own child died of that signal."""
    number = -returncode
    if number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    sys.exit(128 + number if number > 0 else returncode)
