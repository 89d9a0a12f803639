"""What is usual on one site."""

from dataclasses import dataclass, field
from functools import partial
from math import inf

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.estimates import Median
from gateway.policy.model.results import Page


@dataclass(slots=True)
class Baseline:
    """The results of trusted upstreams on one site. Only `health/baselines.py` writes it."""

    results: int = 0
    rates: dict[str, float] = field(default_factory=dict)  # the moving share of results with each sign
    forgiven: dict[str, tuple[float, int]] = field(default_factory=dict)  # a fading count, as of a result
    size: Median = field(default_factory=partial(Median, step=0.15))
    headers: Median = field(default_factory=partial(Median, step=0.15))
    handshake: Median = field(default_factory=partial(Median, step=0.15))
    last_upstream: str = ""
    last_page: Page | None = None
    last_usual: Attempt | None = None  # It gave the latest result with no rare fault, at `usual_at`.
    usual_at: float = -inf
