"""The log: one line for each transition and each failed request, as text or JSON, bounded in a flood."""

import io
import json
import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import UTC, datetime
from typing import Any

from gateway import evidence
from gateway.config.settings import Log
from gateway.output import Output
from gateway.policy.model.breaker import Health, State
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import BlockChanged, Event, Notice, Transition
from gateway.policy.model.failures import printable
from gateway.policy.model.job import Job
from gateway.policy.model.results import Outcome

WINDOW = 10.0
LINES_PER_WINDOW = 50  # Each kind of line has its own count.

log = logging.getLogger("rotagate")
access_log = logging.getLogger("rotagate.access")

_handler = logging.StreamHandler(sys.stderr)
_outputs: list[Output] = []


@contextmanager
def without_blocking() -> Iterator[None]:
    """Within this, nothing that is logged or printed waits for the reader of a standard stream."""
    with ExitStack() as stack:
        for stream, redirect in (sys.stderr, redirect_stderr), (sys.stdout, redirect_stdout):
            if stream is not None:  # The process may have been started with it closed.
                output = Output(stream.fileno(), _dropped_notice)
                _outputs.append(output)
                text = io.TextIOWrapper(output, stream.encoding, "backslashreplace", line_buffering=True)
                stack.enter_context(redirect(stack.enter_context(text)))
        stack.callback(_handler.setStream, _handler.stream)
        _handler.setStream(sys.stderr)
        yield


def dropped() -> int:
    """How many lines have been dropped because standard error or standard output did not take them."""
    return sum(output.dropped for output in _outputs)


def _dropped_notice(lines: int) -> str:
    text = f"{lines} lines were dropped because they could not be written"
    record = log.makeRecord(
        log.name, logging.WARNING, "", 0, text, (), None, extra={"fields": {"dropped": lines}}
    )
    return _handler.format(record) + "\n"


def install(settings: Log) -> None:
    """Send this process's log to standard error."""
    logging.basicConfig(handlers=[_handler], level=logging.WARNING, force=True)
    adjust(settings)


def adjust(settings: Log) -> None:
    _handler.setFormatter(_Json() if settings.format == "json" else _Text())
    log.setLevel(settings.level.upper())
    access_log.setLevel(logging.INFO if settings.access else logging.CRITICAL)


class EventLog:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._window_ends = 0.0
        self._lines: Counter[str] = Counter()
        env.listeners.append(self._note)

    def finished(self, job: Job) -> None:
        went_wrong = job.error or job.outcome is Outcome.BROKEN
        if access_log.isEnabledFor(logging.INFO):
            _log_job(access_log, logging.WARNING if went_wrong else logging.INFO, job, self._env)
        elif self._admit("failed requests" if went_wrong else "requests"):
            _log_job(log, logging.WARNING if went_wrong else logging.DEBUG, job, self._env)

    def _note(self, event: Event) -> None:
        match event:
            case Transition(id, address, old, new) if self._admit("transitions"):
                level = logging.WARNING if new.state is State.DISABLED else logging.INFO
                fields = {"upstream": id, "from": old.state, "to": new.state, "reason": new.reason}
                text = f"upstream {id} ({address}) {old.state} -> {_describe_health(new)}"
                log.log(level, "%s", text, extra={"fields": fields | {"stage": new.stage}})
            case BlockChanged(site, id, new) if new.until is not None and self._admit("blocks"):
                wait = new.until - new.since
                text = f"upstream {id} cooling on {site} for {wait:.0f}s: {new.reason}: {new.detail}"
                log.info("%s", text, extra={"fields": {"upstream": id, "site": site, "reason": new.reason}})
            case Notice(text, warning) if self._admit("notices"):
                log.log(logging.WARNING if warning else logging.INFO, "%s", text)

    def tick(self) -> None:
        if time.monotonic() < self._window_ends:
            return
        for kind, lines in self._lines.items():
            if lines > LINES_PER_WINDOW:
                log.warning(
                    "%d more %s in the last %.0fs were not logged", lines - LINES_PER_WINDOW, kind, WINDOW
                )
        self._lines.clear()
        self._window_ends = time.monotonic() + WINDOW

    def _admit(self, kind: str) -> bool:
        self._lines[kind] += 1
        return self._lines[kind] <= LINES_PER_WINDOW


def _describe_health(health: Health) -> str:
    if health.state is State.PROBE:
        return health.state
    wait = f" for {health.until - health.since:.3g}s" if health.until else ""
    cause = f"{health.reason} at {health.stage}: " if health.stage else ""
    return f"{health.state}{wait}: {cause}{health.detail}"


def _log_job(logger: logging.Logger, level: int, job: Job, env: Environment) -> None:
    fields = evidence.describe(job, env)
    outcome = job.error or fields["outcome"]
    if job.carrier and not job.error:
        outcome += f" via {fields['upstream']} in {fields['latency_ms']} ms, {job.bytes} bytes"
    if job.fault:
        outcome += f"; {job.fault.detail}"
    if job.unopened:
        outcome += f"; left unopened: {job.unopened}"
    if job.error and job.attempts and (last := job.attempts[-1].failure) and last.detail not in job.error:
        outcome += f"; last: {last.detail}"
    text = f"request {job.id} {job.method} {fields['target']} {job.status or '-'}: {outcome}"
    logger.log(level, "%s", text, extra={"fields": fields})


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = self.formatTime(record, "%Y-%m-%d %H:%M:%S")
        line = f"{when} {record.levelname.lower():7} {printable(record.getMessage(), 2000)}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))
