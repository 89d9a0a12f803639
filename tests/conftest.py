"""Set ROTAGATE_TEST_PORTABLE=1 to run without uvloop and os.splice, as on Windows."""

import asyncio
import os
import sys

import pytest
from hypothesis import settings

from tests import kit

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in list(os.environ):
    if name.lower().endswith("_proxy") or name in ("ROTAGATE_PASSWORD", "ROTAGATE_TOKEN", "ROTAGATE_STATE"):
        del os.environ[name]
if kit.PORTABLE and hasattr(os, "splice"):
    del os.splice


def pytest_asyncio_loop_factories():
    if kit.PORTABLE or sys.platform == "win32":
        return {"asyncio": asyncio.new_event_loop}
    import uvloop

    return {"uvloop": uvloop.new_event_loop}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI may not skip: {report.longrepr}"
    return report


@pytest.fixture
async def world(tmp_path, caplog):
    """Upstreams, sites and gateways on loopback. A traceback in any gateway's log fails the test."""
    async with kit.World(tmp_path) as world:
        yield world
    records = caplog.get_records("call") + caplog.records
    assert not [caplog.handler.format(record) for record in records if record.exc_info]
    assert not [process.log for process in world.processes if "Traceback" in process.log]
