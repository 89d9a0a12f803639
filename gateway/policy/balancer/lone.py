"""Telling a lone proxy with one address from a vendor's endpoint, by what a site's 429s do.

A new connection cures an endpoint's 429, and slowing down does not. For one address it is the reverse.
"""

from gateway.policy.model.pace import Lone
from gateway.policy.model.upstream import Upstream

CONVINCING = 10  # One URL's first four 429s weigh this much.
SHORTEST = 0.5  # They must go on for this long, since an endpoint's may come in a cluster by chance.
SETTLING = 4  # pages, by which one address has come near its gap
CURE = 3.0  # It is not refused at this many times that gap.


def may_be_one_address(upstream: Upstream) -> bool:
    return upstream.is_lone and not (upstream.spec.rotating or upstream.placeholders)


def weigh(lone: Lone, weight: int, pages: int, now: float) -> None:
    """Take it for one address once 429s outweigh the site's pages. Each mistake makes that harder."""
    if lone.weight <= pages - lone.pages_before:
        lone.since, lone.pages_before, lone.weight = now, pages, 0
    lone.weight += weight
    served = pages - lone.pages_before
    if lone.weight - served >= CONVINCING * 8**lone.mistakes and now > lone.since + SHORTEST:
        lone.gap, lone.pages_before = (now - lone.since) / (served + 1), pages


def is_mistaken(lone: Lone, gap: float, pages: int) -> bool:
    """Whether 429s go on though the gap has grown far past the one that its first pages had."""
    if lone.gap and pages < lone.pages_before + SETTLING:
        lone.gap = gap
    return 0 < CURE * lone.gap < gap


def release(lone: Lone) -> None:
    lone.gap, lone.weight, lone.mistakes = 0.0, 0, lone.mistakes + 1
