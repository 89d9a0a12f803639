"""Timeouts that cost almost nothing to set, put off or cancel. A tunnel needs several, and few ever ring."""

import asyncio
import time
from collections.abc import Callable
from math import inf

SLOT = 0.01  # alarms that fall in one slot share one of the loop's timers, and ring at its end
FAR = 30.0

Due = Callable[[], float]


def never() -> float:
    return inf


class Alarms:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._slots: dict[int, set[Alarm]] = {}

    def slot_for(self, at: float) -> "set[Alarm]":
        number = int(at / SLOT) + 1
        if at > time.monotonic() + FAR:
            number -= number % 100  # look in up to a second early, and set it exactly then
        slot = self._slots.get(number)
        if slot is None:
            slot = self._slots[number] = set()
            self.loop.call_later(max(number * SLOT - time.monotonic(), 0.001), self._ring, number)
        return slot

    def _ring(self, number: int) -> None:
        slot = self._slots.pop(number)
        while slot:
            slot.pop().check()


class Alarm:
    """Rings when the time given by `due` has come. `due` is asked again then, so putting it off is free."""

    __slots__ = ("_alarms", "_at", "_ring", "_slot", "due")

    def __init__(self, alarms: Alarms, due: Due, ring: Callable[[], object]) -> None:
        self._alarms, self.due, self._ring = alarms, due, ring
        self._slot: set[Alarm] | None = None
        self._at = inf

    def set(self) -> None:
        """Call whenever the time may have come closer."""
        at = self.due()
        if at < self._at:
            if self._slot:
                self._slot.discard(self)
            self._at, self._slot = at, self._alarms.slot_for(at)
            self._slot.add(self)

    def cancel(self) -> None:
        if self._slot:
            self._slot.discard(self)
        self._slot, self._at = None, inf

    def check(self) -> None:
        self._slot, self._at = None, inf
        if self.due() <= time.monotonic():
            self._ring()
        else:
            self.set()
