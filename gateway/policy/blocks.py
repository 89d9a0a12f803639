"""Cooldowns of one upstream on one site."""

from collections import OrderedDict
from dataclasses import dataclass
from math import inf

from gateway.policy.failures import Failure, Kind
from gateway.policy.health import JITTER, backoff
from gateway.policy.rules import Cooldown

MAX_BLOCKS = 100_000


@dataclass(slots=True)
class Block:
    reason: str
    detail: str
    since: float
    until: float
    level: int = 1
    asked: bool = False  # the site named the time, so not even the last resort goes against it
    lifted: bool = False  # its probe got through; it is kept so that a relapse waits longer
    probe: object | None = None
    used_at: float = -inf  # by the last resort

    def holds(self, now: float) -> bool:
        return not self.lifted and (now < self.until or self.probe is not None)


def blocked(old: Block | None, failure: Failure, now: float, cooldown: Cooldown, chance: float) -> Block:
    level = old.level if old and old.reason == failure.kind else 0
    if failure.retry_after is not None:
        wait = min(failure.retry_after, cooldown.site_max)
    elif failure.kind is Kind.TARGET_BLOCKED:
        wait = backoff(cooldown.site_base, cooldown.site_max, level) * (1 - JITTER * chance)
    else:
        wait = backoff(cooldown.base, cooldown.max, level) * (1 - JITTER * chance)
    return Block(failure.kind, failure.detail, now, now + wait, level + 1, failure.retry_after is not None)


class Blocks:
    def __init__(self) -> None:
        self.by_site: dict[str, dict[str, Block]] = {}
        self.oldest_first: OrderedDict[tuple[str, str], Block] = OrderedDict()

    def get(self, site: str, upstream_id: str) -> Block | None:
        return self.oldest_first.get((site, upstream_id))

    def put(self, site: str, upstream_id: str, block: Block | None) -> None:
        if self.oldest_first.pop((site, upstream_id), None):
            del self.by_site[site][upstream_id]
            if not self.by_site[site]:
                del self.by_site[site]
        if block:
            self.by_site.setdefault(site, {})[upstream_id] = self.oldest_first[site, upstream_id] = block
            if len(self.oldest_first) > MAX_BLOCKS:
                self.put(*next(iter(self.oldest_first)), None)

    def of_upstream(self, upstream_id: str) -> list[tuple[str, Block]]:
        return [(site, blocks[upstream_id]) for site, blocks in self.by_site.items() if upstream_id in blocks]

    def expire(self, now: float, cooldown: Cooldown) -> None:
        memory = max(cooldown.site_max, cooldown.max)
        while self.oldest_first:
            pair, block = next(iter(self.oldest_first.items()))
            if now < block.until + memory:
                break
            self.put(*pair, None)
