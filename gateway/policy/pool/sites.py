"""The sites that have been asked for, and those that the configuration names."""

from collections import OrderedDict

from gateway.policy.model.job import Site
from gateway.policy.model.rules import NO_RULE, Rules
from gateway.signs import site_of

MAX_SITES = 10_000  # Past this, the least recently used is forgotten. A `sites:` entry never is.


class Sites:
    def __init__(self) -> None:
        self._configured: dict[str, Site] = {}
        self._seen: OrderedDict[str, Site] = OrderedDict()
        self._other_sites = NO_RULE

    def apply(self, rules: Rules) -> None:
        known, self._configured = self._configured, {}
        for name, rule in rules.sites.items():
            site = self._configured[name] = known.get(name) or self._seen.pop(name, None) or Site(name)
            site.rule = rule
        self._other_sites = rules.other_sites
        for site in self._seen.values():
            site.rule = rules.other_sites

    def of(self, host: str) -> Site:
        name = site_of(host, self._configured)
        if site := self._seen.get(name):
            self._seen.move_to_end(name)
        elif not (site := self._configured.get(name)):
            site = self._seen[name] = Site(name, self._other_sites)
            if len(self._seen) > MAX_SITES:
                self._seen.popitem(last=False)
        return site

    def all(self) -> list[Site]:
        return [*self._configured.values(), *self._seen.values()]
