"""What all jobs share."""

from dataclasses import dataclass

from gateway.policy.engine import Engine
from gateway.proxy.queue import Queue
from gateway.proxy.standby import StandbyTunnels
from gateway.proxy.unused import UnusedTunnels
from gateway.tasks import Tasks
from gateway.upstream.dialer import Dialer


@dataclass(frozen=True, slots=True)
class Services:
    engine: Engine
    dialer: Dialer
    queue: Queue
    standby: StandbyTunnels
    unused: UnusedTunnels
    tasks: Tasks
