"""What all jobs share."""

from typing import NamedTuple

from gateway.policy.engine import Engine
from gateway.proxy.queue import Queue
from gateway.proxy.standby import StandbyTunnels
from gateway.proxy.unused import UnusedTunnels
from gateway.tasks import Tasks
from gateway.upstream.dialer import Dialer


class Services(NamedTuple):
    engine: Engine
    dialer: Dialer
    queue: Queue
    standby: StandbyTunnels
    unused: UnusedTunnels
    tasks: Tasks
