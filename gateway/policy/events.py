"""What policy tells the store, the log and the open tunnels."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from gateway.policy.accounts import Account
from gateway.policy.blocks import Block
from gateway.policy.health import Health
from gateway.policy.sessions import Session
from gateway.policy.upstreams import Upstream

if TYPE_CHECKING:
    from gateway.policy.jobs import Job


class Transition(NamedTuple):
    upstream: Upstream
    old: Health
    new: Health


class BlockChanged(NamedTuple):
    site: str
    upstream_id: str
    block: Block | None


class AccountChanged(NamedTuple):
    account: Account


class SessionChanged(NamedTuple):
    session: Session


class Departed(NamedTuple):
    """What is remembered of an upstream that is not in the list has changed."""

    upstream_id: str
    unheld: bool = False  # an operator's `disable` has passed from it to its successor


class Evict(NamedTuple):
    """Open tunnels whose job `applies` must close."""

    applies: Callable[["Job"], bool]


class Finished(NamedTuple):
    """Sent for a job that failed, and for every job when `Pool.announce_all` is set."""

    job: "Job"


class Notice(NamedTuple):
    text: str
    trouble: bool = True


Event = Transition | BlockChanged | AccountChanged | SessionChanged | Departed | Evict | Finished | Notice
