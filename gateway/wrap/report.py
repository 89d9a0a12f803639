"""What `run` says on standard error, which it shares with the command: a few problems, and a summary."""

import heapq
import logging
import sys
from collections.abc import Iterator, Sequence

from gateway.policy.engine import Engine
from gateway.policy.model.failures import printable
from gateway.policy.model.results import Outcome
from gateway.wrap.environment import EVERY_HOST

FAILURES_SHOWN = 3
PROBLEMS_SHOWN = 20
PACES_SHOWN = 3


def say(text: str) -> None:
    print(f"rotagate: {printable(text, 2000)}", file=sys.stderr)


class BriefLog(logging.Handler):
    """Says each problem once, and the first few failed requests. One upstream's troubles are left out."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._failures: set[str] = set()
        self._problems: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text, fields = self.format(record), getattr(record, "fields", {})
        if "request" in fields:
            _say_once(text, self._failures, FAILURES_SHOWN)
        elif "upstream" not in fields and not text.endswith("were not logged"):
            _say_once(text, self._problems, PROBLEMS_SHOWN)


def _say_once(text: str, said: set[str], most: int) -> None:
    if text not in said and len(said) < most:
        said.add(text)
        say(text)


def on_exemptions(inherited: Sequence[str]) -> Iterator[str]:
    if EVERY_HOST in inherited:
        yield f"no_proxy has '{EVERY_HOST}', which is left out, since everything would go direct"
    if hosts := [host for host in inherited if host != EVERY_HOST]:
        yield f"these are in no_proxy, so they go direct: {', '.join(hosts)}"


def summary(engine: Engine, unopened: int) -> Iterator[str]:
    stats, sites = engine.stats, engine.sites.all()
    if not stats.jobs:
        yield "no request came through the gateway. A client that ignores the proxy variables goes direct"
        return
    counts = [_count(stats.served, "page"), _count(sum(site.blocks for site in sites), "block")]
    if blocked := stats.outcomes[Outcome.BLOCKED]:
        counts[-1] += f" ({blocked:,} passed on)"
    if errors := stats.outcomes[Outcome.SITE_ERROR]:
        counts.append(_count(errors, "site error"))
    if broken := stats.outcomes[Outcome.BROKEN]:
        counts.append(_count(broken, "broken answer"))
    yield ", ".join([*counts, f"{stats.failed:,} failed"])
    paced = [site for site in sites if site.requests and site.pace.gap]
    for site in heapq.nlargest(PACES_SHOWN, paced, key=lambda site: site.requests):
        yield f"learned pace for {site.name}: {site.pace.gap:.3g} s between one exit's requests"
    if len(paced) > PACES_SHOWN:
        yield f"learned a pace for {_count(len(paced) - PACES_SHOWN, 'more site')}"
    if unopened:
        yield (
            f"{_count(unopened, 'tunnel')} of a browser stayed unopened to keep its TLS fingerprint, so the "
            "requests inside were not rotated, paced or retried. `intercept: force` opens them"
        )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
