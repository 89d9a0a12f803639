"""Learning one pace for a site from the 429s of all its exits, and holding each exit to it.

A 429 lengthens the gap between an exit's requests, to a little more than that exit has lately been allowed.
Pages shorten it again, slowly at first and then faster, so a limit that is raised is soon found.
"""

from collections import OrderedDict
from collections.abc import Hashable

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import PaceChanged
from gateway.policy.model.job import Job, Site
from gateway.policy.model.pace import Exit, Slowdown
from gateway.policy.model.upstream import Upstream

MAX_EXITS, EXIT_MEMORY = 100_000, 300.0
PAUSE = 5.0  # After this long without a request, an exit's earlier ones say nothing of the limit.
AVERAGED = 64  # An exit's rate is taken over at most this many pages.
MARGIN = 1.05
STREAK_STEP = 0.15  # Each slowdown that was not enough makes the next one larger by this share.
PROBE, MAX_PROBE = 5e-5, 0.05  # A round of pages shortens the gap by PROBE x rounds², up to this share.
HALF_LIFE = 1800.0
SHORTEST_GAP = 0.001
SHORTEST_REST, LONGEST_REST = 0.1, 32.0  # An exit that would have to rest longer than that is banned.
SPREAD = 0.8  # Exits take their turns evenly over this share of the gap, so that few are refused at once.


class Pacing:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._exits: OrderedDict[Hashable, Exit] = OrderedDict()  # the least recently used first

    def free_at(self, job: Job, upstream: Upstream) -> float:
        """When the upstream may next be asked for a site that has a pace."""
        pace, exit = job.site.pace, self._exits.get(_key(job, upstream))
        if exit is None:
            return 0.0
        if exit.refusals:
            return max(exit.sent_at, exit.refused_at) + _rest(exit)
        return max(exit.sent_at + pace.gap, 0.0 if upstream.changes_exit else pace.next_at)

    def began(self, job: Job, attempt: Attempt, now: float) -> None:
        if (key := _key(job, attempt.upstream)) is None:
            return
        pace, exit = job.site.pace, self._exits.get(key)
        if exit is None or exit.pace is not pace:
            exit = self._exits[key] = Exit(pace, now)
            pace.exits += 1
        self._exits.move_to_end(key)
        idle = now - exit.sent_at
        if idle > PAUSE + 2 * pace.gap and not exit.refusals:
            exit.since, exit.served = now, 0
        exit.sent_at, exit.sent, attempt.paced = now, exit.sent + 1, exit
        if pace.gap:
            exit.was_held = job.queued or idle < 1.25 * pace.gap
            spacing = SPREAD * pace.gap / pace.exits
            pace.next_at = max(pace.next_at, now - 2 * spacing - 0.005) + spacing

    def sent(self, exit: Exit, now: float) -> None:
        exit.sent_at = now

    def served(self, site: Site, attempt: Attempt, now: float) -> None:
        pace = site.pace
        pace.pages += 1
        if (exit := attempt.paced) is None:
            return
        if exit.refusals and attempt.began > exit.refused_at:
            exit.refusals, exit.slowdown, exit.since, exit.served = 0, None, exit.refused_at, 0
        exit.served, exit.has_served = exit.served + 1, True
        if exit.served > AVERAGED:
            exit.since, exit.served = (exit.since + now) / 2, exit.served // 2
        if pace.gap:
            step = min(MAX_PROBE, PROBE * pace.rounds**2) / pace.exits if exit.was_held else 0.0
            pace.rounds += 1 / pace.exits if exit.was_held else 0.0
            aged, pace.aged_at = 0.5 ** ((now - pace.aged_at) / HALF_LIFE), now
            pace.gap *= aged * (1 - step)
            if pace.gap < SHORTEST_GAP:
                self._forget(site)

    def is_banned(self, exit: Exit, attempt: Attempt) -> bool:
        """Whether a 429 means "not you": it came at once, or at a pace that other exits are allowed."""
        if not exit.refusals or attempt.began < exit.refused_at:
            return exit.sent == 1
        pace = exit.pace
        others_are_allowed = pace.pages - exit.pages_before > pace.exits * (exit.served + 2)
        return others_are_allowed or not exit.has_served or _rest(exit) > LONGEST_REST

    def refused(
        self, site: Site, exit: Exit, attempt: Attempt, now: float, *, slows: bool
    ) -> Slowdown | None:
        """The exit rests, and the site slows down unless it already has since the request began."""
        pace, is_first = site.pace, not exit.refusals
        if attempt.began < exit.refused_at:
            return None
        is_alone = not is_first and pace.pages > exit.pages_before
        if is_first:
            exit.pages_before = pace.pages
        exit.refusals, exit.refused_at = exit.refusals + 1, now
        if not slows or is_alone or attempt.began < pace.slowed_at:
            return None
        allowed = max((now - exit.since) / (exit.served + 1), SHORTEST_GAP)
        old = pace.gap or allowed
        pace.streak = pace.streak + 1 if pace.rounds < 3 and pace.gap else 0
        stepped = old * (MARGIN + STREAK_STEP * pace.streak) if is_first else old
        pace.gap = max(old, min(stepped, 2 * allowed), min(MARGIN * allowed, 3 * old))
        pace.slowed_at = pace.aged_at = now
        pace.rounds, pace.slowdowns = 0.0, pace.slowdowns + 1
        exit.slowdown = Slowdown(pace, pace.gap / old)
        self._env.emit(PaceChanged(site.name, pace.gap))
        return exit.slowdown

    def excuse(self, exit: Exit) -> None:
        """Its refusals were not about its pace."""
        exit.refusals, exit.slowdown = 0, None

    def undo(self, site: Site, slowdown: Slowdown | None) -> None:
        if slowdown and slowdown.factor and site.pace.gap:
            pace = site.pace
            pace.gap, pace.slowdowns, slowdown.factor = pace.gap / slowdown.factor, pace.slowdowns - 1, 0.0
            if pace.slowdowns <= 0:
                self._forget(site)

    def restore(self, site: Site, gap: float, at: float) -> None:
        """Take in a pace from the store."""
        pace = site.pace
        pace.gap = gap * 0.5 ** ((self._env.clock() - at) / HALF_LIFE)
        pace.slowed_at, pace.aged_at, pace.rounds, pace.slowdowns = (
            at,
            self._env.clock(),
            0.0,
            pace.slowdowns + 1,
        )

    def expire(self, now: float) -> None:
        while oldest := next(iter(self._exits.values()), None):
            if len(self._exits) <= MAX_EXITS and now < oldest.sent_at + EXIT_MEMORY + oldest.pace.gap:
                break
            self._exits.popitem(last=False)
            oldest.pace.exits = max(1, oldest.pace.exits - 1)

    def _forget(self, site: Site) -> None:
        site.pace.gap, site.pace.slowdowns = 0.0, 0
        self._env.emit(PaceChanged(site.name, 0.0))


def _key(job: Job, upstream: Upstream) -> Hashable:
    """An endpoint has an address for each session, and a new one for each request without a session."""
    if not upstream.changes_exit:
        return job.site.name, upstream.exit_ip or upstream.id
    owner = job.session.name if job.session else job.options.lease
    return owner and (job.site.name, upstream.id, owner)


def _rest(exit: Exit) -> float:
    return max(exit.pace.gap, SHORTEST_REST) * 2.0 ** (exit.refusals - 1)
