"""Timeouts that share the loop's timers."""

import asyncio
import time

from gateway.upstream.alarms import Alarm, Alarms


async def test_a_fault_in_one_alarm_silences_no_other():
    alarms, at, fired, faults = Alarms(), time.monotonic() + 0.02, [], []
    alarms.loop.set_exception_handler(lambda loop, context: faults.append(context))

    def fire():
        fired.append(True)
        raise RuntimeError

    for _ in range(3):
        Alarm(alarms, lambda: at, fire).set()
    await asyncio.sleep(0.1)
    assert (len(fired), len(faults)) == (3, 3)
