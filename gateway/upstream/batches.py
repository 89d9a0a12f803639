"""Taking the jobs that are ready through each short step together.

One job's whole way is too long for the processor's caches and branch predictor. When many jobs repeat one
short step before any goes on to the next, the same code takes little more than half the time.
"""

import asyncio
from enum import IntEnum, auto


class Step(IntEnum):
    PICK = auto()
    SEND = auto()
    CONNECT = auto()
    OPENED = auto()
    FIRST_BYTES = auto()
    ANSWERED = auto()
    DELIVER = auto()
    JUDGE = auto()
    FINISH = auto()


class Batches:
    """Each turn of the loop runs one step. The steps go round in order, so jobs gather into one batch."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Step, list[asyncio.Future[None]]] = {}
        self._is_running = False

    def join(self, step: Step) -> asyncio.Future[None]:
        turn = self._loop.create_future()
        if step in self._waiting:
            self._waiting[step].append(turn)
        else:
            self._waiting[step] = [turn]
            if not self._is_running:
                self._is_running = True
                self._loop.call_soon(self._run, step)
        return turn

    def _run(self, step: Step) -> None:
        for turn in self._waiting.pop(step):
            if not turn.cancelled():
                turn.set_result(None)
        self._loop.call_soon(self._run_after, step)

    def _run_after(self, last: Step) -> None:
        if self._waiting:
            self._run(min([step for step in self._waiting if step > last] or self._waiting))
        else:
            self._is_running = False
