"""Validates the queries and bodies of API calls."""

from collections.abc import Sequence
from typing import Annotated, Self

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from gateway.config.values import Count, Country, Duration, PoolName, Scheme
from gateway.policy.model.breaker import State
from gateway.policy.model.failures import Refused, printable
from gateway.policy.model.session import DEFAULT_TTL, MAX_TTL
from gateway.policy.model.spec import DEFAULT_POOL

MAX_PAGE = 10_000
MAX_JSON = 64 * 1024

Text = Annotated[str, Field(min_length=1, max_length=255, pattern=r"^\P{C}*$")]
Ttl = Annotated[Duration, Field(le=MAX_TTL)]


class Input(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Page(Input):
    limit: int = Field(100, ge=0)
    offset: int = Field(0, ge=0, le=10**9)

    @property
    def end(self) -> int:
        return self.offset + min(self.limit, MAX_PAGE)

    def of[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.offset : self.end]


class UpstreamsQuery(Page):
    state: State | None = None
    pool: str | None = None
    q: str | None = None


class RequestsQuery(Page):
    failed: bool = False


class SitesQuery(Page):
    paced: bool = False


class BlocksQuery(Page):
    site: str | None = None


class LeasesQuery(Page):
    limit: int = Field(MAX_PAGE, ge=0)


class TransitionsQuery(Page):
    offset: int = Field(0, ge=0, le=MAX_PAGE)


class ImportQuery(Input):
    scheme: Scheme = "http"
    pool: PoolName = DEFAULT_POOL
    country: Country | None = None
    tier: Annotated[Count, Field(le=1000)] = 1


class Renewal(Input):
    ttl: Ttl | None = None


class NewLease(Input):
    holder: Text = "anonymous"
    ttl: Ttl = DEFAULT_TTL
    pool: Text | None = None
    country: Text | None = None


class Report(Input):
    site: Annotated[str, Field(min_length=1, max_length=8192)] | None = None
    session: Text | None = None
    lease: Text | None = None
    request: Text | None = None
    retry_after: float | None = Field(None, ge=0)
    current: bool = False

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if [self.session, self.lease, self.request].count(None) != 2:
            raise ValueError("give exactly one of session, lease and request")
        if self.site is None and self.request is None:
            raise ValueError("site is required")
        return self


def query[Model: Input](request: web.Request, model: type[Model]) -> Model:
    try:
        return model.model_validate({key: value for key, value in request.query.items() if value})
    except ValidationError as error:
        raise _refused(error) from None


async def body[Model: Input](request: web.Request, model: type[Model]) -> Model:
    try:
        return model.model_validate_json(await request.clone(client_max_size=MAX_JSON).read() or b"{}")
    except ValidationError as error:
        raise _refused(error) from None


def _refused(error: ValidationError) -> Refused:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    message = first["msg"].removeprefix("Value error, ")
    return Refused(400, printable(f"{place}: {message}" if place else message))
