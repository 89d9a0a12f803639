"""Keeps the CA in step with the settings. Only a gateway that needs a CA imports cryptography."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.config.errors import ConfigError
from gateway.config.settings import CaFiles, Settings
from gateway.intercept.certificates import Certificates
from gateway.policy.model.rules import Rules

if TYPE_CHECKING:
    from gateway.intercept.authority import Authority

log = logging.getLogger("rotagate")


class CaLoader:
    def __init__(self, certificates: Certificates, in_memory: Authority | None) -> None:
        self._certificates = certificates
        self._in_memory = in_memory
        self.problem: str | None = None

    async def load(self, settings: Settings) -> None:
        """Raises `ConfigError`. Settings that intercept nothing need no CA, so none is made for them."""
        if not settings.intercepts:
            return
        in_memory = self._in_memory if isinstance(settings.ca, Path) else None
        authority = in_memory or await asyncio.to_thread(open_authority, settings.ca)
        if self._certificates.authority not in (None, authority):
            log.warning("the CA has changed: clients must trust what `rotagate ca` now prints")
        self._certificates.use(authority)

    async def reload(self, settings: Settings) -> None:
        """A CA that cannot be used is only a problem here, since the gateway is already serving."""
        try:
            await self.load(settings)
        except ConfigError as error:
            outcome = "keeping the last good CA" if self._certificates.authority else "HTTPS stays unopened"
            if (problem := f"{error} ({outcome})") != self.problem:
                log.warning("%s", problem)
            self.problem = problem
        else:
            self.problem = None

    def limit(self, rules: Rules) -> Rules:
        """Return the rules that can be followed. Without a CA, they intercept nothing."""
        if self._certificates.authority:
            return rules
        sites = {name: replace(rule, intercept=False) for name, rule in rules.sites.items()}
        return replace(rules, sites=sites, other_sites=replace(rules.other_sites, intercept=False))


def open_authority(source: CaFiles | Path, *, anew: bool = False) -> Authority:
    """Read the operator's files, or the gateway's own, which is made if need be. This blocks."""
    from gateway.intercept import files

    try:
        if isinstance(source, Path):
            return files.replace_authority(source) if anew else files.read_or_make_authority(source)
        if anew:
            raise ConfigError("the configuration names your own CA under `ca`: replace its files yourself")
        return files.read_authority(source.cert, source.key)
    except files.AuthorityError as error:
        raise ConfigError(f"ca: {error}") from None
