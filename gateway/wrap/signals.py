"""Passing signals on to a command, so that it gets each one once.

The command stays in our process group, where the terminal and job control treat it as they would without us.
A signal to the group, such as Ctrl-C, has then reached it already, and one to us alone has not. The two look
alike to us, so we ask a third member of the group whether it got the signal too.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import PIPE, Popen

# It starts with the signals blocked, so each stays pending until it is asked about.
_THIRD_MEMBER = """
import signal, sys
for number in map(int, sys.stdin):
    print(signal.sigwait([number]) if number in signal.sigpending() else 0, flush=True)
"""

if sys.platform == "win32":

    @contextmanager
    def passing_on_signals(start: Callable[[], Popen[bytes]]) -> Iterator[Popen[bytes]]:
        """The console sends Ctrl-C to the command itself, and there are no other signals."""
        signal.signal(signal.SIGINT, lambda number, frame: None)
        yield start()

else:
    PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}

    @contextmanager
    def passing_on_signals(start: Callable[[], Popen[bytes]]) -> Iterator[Popen[bytes]]:
        """Starts the command. From then on no signal stops us, so that the state is always saved."""
        loop = asyncio.get_running_loop()

        def pass_on(number: int) -> None:
            if command.returncode is None and not has_reached_command(number):
                command.send_signal(number)

        def has_reached_command(number: int) -> bool:
            try:
                return _has_got(member, number) and os.getpgid(command.pid) == os.getpgrp()
            except OSError:  # One of the two has just ended.
                return False

        ignored = {number for number in PASSED_ON if signal.getsignal(number) is signal.SIG_IGN}
        with _start_third_member() as member:
            for number in PASSED_ON - ignored:
                loop.add_signal_handler(number, pass_on, number)
            command = start()
            for number in ignored:  # The command had to inherit these as ignored, as under `nohup`.
                loop.add_signal_handler(number, pass_on, number)
            yield command

    def _start_third_member() -> Popen[bytes]:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        try:
            return Popen([sys.executable, "-IS", "-c", _THIRD_MEMBER], stdin=PIPE, stdout=PIPE, bufsize=0)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _has_got(member: Popen[bytes], number: int) -> bool:
        assert member.stdin and member.stdout
        member.stdin.write(b"%d\n" % number)
        return member.stdout.readline() == b"%d\n" % number
