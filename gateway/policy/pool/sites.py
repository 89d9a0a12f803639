"""The sites that have been asked for, and those that the configuration names."""

from collections import OrderedDict

from gateway.policy.model.failures import Refused
from gateway.policy.model.job import Site
from gateway.policy.model.rules import NO_RULE, Rules
from gateway.signs import site_of

MAX_SITES = 10_000  # Past this, the least recently used is forgotten. A `sites:` entry never is.


class Sites:
    def __init__(self) -> None:
        self._configured: dict[str, Site] = {}
        self._seen: OrderedDict[str, Site] = OrderedDict()
        self._other_sites = NO_RULE
        self.intercepts = False  # Some site's TLS is opened.

    def apply(self, rules: Rules) -> None:
        known, self._configured = self._configured, {}
        for name, rule in rules.sites.items():
            site = self._configured[name] = known.get(name) or self._seen.pop(name, None) or Site(name)
            site.rule = rule
        self._other_sites = rules.other_sites
        self.intercepts = any(rule.intercept for rule in (rules.other_sites, *rules.sites.values()))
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

    def opens(self, target: str, server_name: str) -> bool:
        """Whether TLS to the target is opened. Raises `Refused` if the server name's entry says otherwise."""
        own, named = (self._configured.get(site_of(name, self._configured)) for name in (target, server_name))
        opens = bool(own.rule.intercept if own else self._other_sites.intercept)
        if named is None or bool(named.rule.intercept) == opens:
            return opens
        if own is None and (named.rule.intercept or _is_address(target)):
            return not opens
        # Opening it would go against one site's rules, and passing it through would dodge the other's.
        raise Refused(421, f"a CONNECT to {target} was followed by a ClientHello for {server_name}")

    def of_request(self, target: str, server_name: str, host: str) -> Site:
        """The site of a decrypted request, which has three names. None of them can dodge a `sites:` entry."""
        if target == server_name == host:
            return self.of(target)
        named = {site_of(name, self._configured) for name in (target, server_name, host)}
        entries = named & self._configured.keys()
        if len(entries) > 1:
            names = ", ".join(sorted(entries))
            raise Refused(421, f"the connection and its request name different sites: {names}")
        return self.of(entries.pop() if entries else server_name if _is_address(target) else target)

    def all(self) -> list[Site]:
        return [*self._configured.values(), *self._seen.values()]


def _is_address(host: str) -> bool:
    return ":" in host or host[-1].isdigit()
