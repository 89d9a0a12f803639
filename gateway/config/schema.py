"""The keys of the settings file, and what each may hold. Defaults that policy reads live in its `rules`."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gateway.config.errors import ConfigError
from gateway.config.lists.fields import check_login
from gateway.config.values import (
    Address,
    Amount,
    BlockTexts,
    Count,
    Country,
    Duration,
    FileName,
    InterceptSetting,
    Interval,
    Listen,
    PoolName,
    Scheme,
    SiteName,
    Statuses,
    WebUrl,
    read_address,
)
from gateway.policy.model.rules import Budget, Checks, Cooldown, PoolRule, Rotate, Rules, SiteRule, Strategy
from gateway.policy.model.spec import DEFAULT_POOL
from gateway.signs import EVERY_SITE

DEFAULT_LISTEN = Address("127.0.0.1", 8899)

_RULES, _POOL, _SITE = Rules(), PoolRule(), SiteRule()
_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_OrEmpty = BeforeValidator(lambda value: {} if value is None else value)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, value: object) -> object:
        """A section whose keys are all commented out is null to YAML."""
        return {} if value is None else value


class BudgetSection(Section):
    attempts: Count = _RULES.budget.attempts
    deadline: Duration = _RULES.budget.deadline
    connect: Duration = _RULES.budget.connect
    response: Duration = _RULES.budget.response
    stall: Duration = _RULES.budget.stall
    idle: Duration = _RULES.budget.idle
    total: Duration | None = _RULES.budget.total


class CooldownSection(Section):
    after: Count = _RULES.cooldown.after
    base: Duration = _RULES.cooldown.base
    max: Duration = _RULES.cooldown.max
    disable_after: Count = _RULES.cooldown.disable_after
    site_base: Duration = _RULES.cooldown.site_base
    site_max: Duration = _RULES.cooldown.site_max

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        self.rule()
        return self

    def rule(self) -> Cooldown:
        """Where only one of a pair is set, the other's default is adjusted to fit it."""
        values = dict(self)
        for low, high in ("base", "max"), ("site_base", "site_max"):
            if values[low] > values[high]:
                if {low, high} <= self.model_fields_set:
                    raise ValueError(f"{low} must not be longer than {high}")
                values[low] = values[high] = values[low if low in self.model_fields_set else high]
        return Cooldown(**values)


class HealthSection(Section):
    url: WebUrl | None = _RULES.health.url
    interval: Duration = _RULES.health.interval


class PoolSection(Section):
    price_per_gb: Amount = _POOL.price_per_gb
    daily_limit_gb: Annotated[Amount, Field(gt=0)] | None = _POOL.daily_limit_gb


class SiteSection(Section):
    pool: PoolName | None = _SITE.pool
    min_interval: Interval = _SITE.min_interval
    max_connections: Count | None = _SITE.max_connections
    block_statuses: Statuses = _SITE.block_statuses
    pace_statuses: Statuses = _SITE.pace_statuses
    block_body: BlockTexts = _SITE.block_body
    retry_blocked: bool = _SITE.retry_blocked
    intercept: InterceptSetting = _SITE.intercept
    rotate: Annotated[Rotate, _AnyCase] = _SITE.rotate

    def over(self, inherited: SiteRule) -> SiteRule:
        """The keys that are written here take the place of the inherited ones."""
        return replace(inherited, **{key: getattr(self, key) for key in self.model_fields_set})


class CaSection(Section):
    cert: FileName
    key: FileName = Field(repr=False)

    @model_validator(mode="before")
    @classmethod
    def _not_one_file(cls, value: object) -> object:
        if isinstance(value, str):
            raise ValueError("give `cert` and `key`. To trust a private authority for sites, use `target_ca`")
        return value


class Log(Section):
    format: Annotated[Literal["text", "json"], _AnyCase] = "text"
    level: Annotated[Literal["debug", "info", "warning"], _AnyCase] = "info"
    access: bool = False


class UpstreamSection(Section):
    url: str | None = Field(default=None, repr=False)
    file: FileName | None = None
    list_url: WebUrl | None = Field(default=None, repr=False)
    refresh: Duration = 600.0
    scheme: Scheme = "http"
    pool: PoolName = DEFAULT_POOL
    country: Country | None = None
    tier: Count = 1
    rotating: bool = False
    max_connections: Count | None = None
    ca: FileName | None = Field(default=None, repr=False)
    username: str | None = None
    password: str | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if [self.url, self.file, self.list_url].count(None) != 2:
            raise ValueError("give exactly one of url, file and list_url")
        if "refresh" in self.model_fields_set and self.list_url is None:
            raise ValueError("refresh is only for a list_url; a file is read again whenever it changes")
        if self.password and not self.username and self.url is None:
            raise ValueError("there is a password but no username")
        check_login(self.username or "", self.password or "")
        return self


class SettingsFile(Section):
    listen: Listen = DEFAULT_LISTEN
    session_listen: Listen | None = None
    admin_listen: Listen | None = None
    password: str | None = Field(default=None, repr=False)
    admin_token: str | None = Field(default=None, repr=False)
    state: str | None = Field(default=None, repr=False)
    drain: Duration = 8.0  # With the last write, this ends before `docker stop` kills at 10 s.
    log: Log = Log()
    strategy: Annotated[Strategy, _AnyCase] = _RULES.strategy
    standby: bool = _RULES.standby
    intercept: InterceptSetting = _SITE.intercept
    target_ca: FileName | None = None
    ca: CaSection | None = None
    # The entries are checked one by one, since there may be very many.
    upstreams: list[Any] | None = Field(default=None, repr=False)
    pools: Annotated[dict[PoolName, PoolSection], _OrEmpty] = {}
    budget: BudgetSection = BudgetSection()
    cooldown: CooldownSection = CooldownSection()
    health: HealthSection = HealthSection()
    sites: Annotated[dict[SiteName, SiteSection], _OrEmpty] = {}

    def listeners(self, listen: str | None) -> tuple[Address, Address, Address]:
        """Return the proxy, session and admin addresses. `listen` is the command line's option."""
        try:
            main = self.listen if listen is None else read_address(listen)
        except ValueError as error:
            raise ConfigError(f"--listen: {error}") from None
        return (
            main,
            self.session_listen or Address(main.host, main.port and main.port + 1),
            self.admin_listen or Address(DEFAULT_LISTEN.host, main.port and main.port + 2),
        )

    def rules(self, *, intercept: bool, retry_blocked: bool) -> Rules:
        """The arguments are the command line's flags. They override the file's value of the same key."""
        sites = dict(self.sites)
        defaults = sites.pop(EVERY_SITE, SiteSection()).over(SiteRule(intercept=self.intercept or intercept))
        if retry_blocked:
            defaults = replace(defaults, retry_blocked=True)
        return Rules(
            strategy=self.strategy,
            standby=self.standby,
            budget=Budget(**dict(self.budget)),
            cooldown=self.cooldown.rule(),
            health=Checks(**dict(self.health)),
            pools={name: PoolRule(**dict(pool)) for name, pool in self.pools.items()},
            sites={name: site.over(defaults) for name, site in sites.items()},
            other_sites=defaults,
        )


SECTIONS: dict[str | int, type[Section]] = {
    "log": Log,
    "ca": CaSection,
    "upstreams": UpstreamSection,
    "pools": PoolSection,
    "budget": BudgetSection,
    "cooldown": CooldownSection,
    "health": HealthSection,
    "sites": SiteSection,
}
