"""Timeouts that are cheap to set, postpone or cancel, because a tunnel needs several and few ever fire."""

import asyncio
import time
from collections.abc import Callable
from math import inf

SLOT = 0.01  # Alarms in one slot share one of the loop's timers, and fire at the slot's end.
COARSE_AFTER = 30.0

Due = Callable[[], float]


def never() -> float:
    return inf


class Alarms:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._slots: dict[int, set[Alarm]] = {}

    def slot_for(self, at: float) -> set[Alarm]:
        number = int(at / SLOT) + 1
        if at > time.monotonic() + COARSE_AFTER:
            # Distant alarms share a timer up to a second early, and are then set again.
            number -= number % 100
        slot = self._slots.get(number)
        if slot is None:
            slot = self._slots[number] = set()
            self.loop.call_later(max(number * SLOT - time.monotonic(), 0.001), self._check_slot, number)
        return slot

    def _check_slot(self, number: int) -> None:
        self._check(self._slots.pop(number))

    def _check(self, slot: set[Alarm]) -> None:
        try:
            while slot:
                slot.pop().check()
        finally:
            if slot:  # A fault in one alarm must not silence the others.
                self.loop.call_soon(self._check, slot)


class Alarm:
    """Fires at the time that `due` gives. `due` is asked again then, so postponing it costs nothing."""

    __slots__ = ("_alarms", "_at", "_callback", "_slot", "due")

    def __init__(self, alarms: Alarms, due: Due, callback: Callable[[], object]) -> None:
        self._alarms, self.due, self._callback = alarms, due, callback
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
            self._callback()
        else:
            self.set()
