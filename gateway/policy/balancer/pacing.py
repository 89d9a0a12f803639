"""Learning one pace for a site from the 429s of all its exits, and holding each exit to it.

A 429 lengthens the gap between an exit's requests, and more so after others lately. Pages shorten
it, slowly at first and then faster, so a limit that is raised is soon found. Exits that all went equally fast
would all be refused at once, so one goes a little quicker, and usually meets the limit alone.
"""

from collections import OrderedDict
from collections.abc import Hashable

from gateway.policy.balancer import lone
from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import PaceChanged
from gateway.policy.model.job import Job, Site
from gateway.policy.model.pace import ExitPace, Lone, Pace, Quota, Slowdown
from gateway.policy.model.upstream import Upstream

MAX_EXITS, EXIT_MEMORY = 100_000, 300.0
IDLE = 5.0  # After this long without a request, an exit's earlier ones say nothing of the limit.
MEASURED, AVERAGED = 6, 128  # An exit's rate is taken over at least and at most this many pages.
HELD = 1.25  # A request that comes within this many gaps of the last is taken to have waited for its turn.
STEP, MAX_STEP = 0.07, 0.55  # The gap grows by this share for each recent 429, and by this at most.
BLIND_STEP = 1.35  # of the gap, when no pages at that gap say how far off it is
RECENT = 80  # pages
TAKE_BACK = 0.4  # A large step may have gone too far, so probing starts sooner after it.
PROBE_PAGES, PROBE_SECONDS = 360, 2.0  # Probing takes at least both of these to get to full speed.
FULL_SPEED = 2  # Each step of probing then takes this many times its progress off the gap.
QUOTA_SLOWNESS = 8  # Probing is this many times slower for each second that a quota made us wait.
SLOWNESS_KEPT = 0.98  # of that, after a 429 that was not a quota's
FULL_POOL = 30  # A smaller one takes smaller steps, and its quickest exit is less far ahead.
SMALLEST_SIZE = 1 / 3  # No pool counts as less than this share of a full one.
MOST_OVER_MEASURED = 2  # A 429 makes the gap at most this many times the refused exit's own.
TIMER_ERROR = 0.005
SPREAD = 0.98  # Exits take their turns evenly over this share of the gap, so that few are refused at once.
HALF_LIFE = 1800.0  # of the gap, whatever the traffic
SHORTEST_GAP, SHORTEST_REST, LONGEST_PAUSE = 0.001, 0.1, 1.0
MAX_RESTS = 10  # An exit's rest doubles with each refusal in a row, up to this many.
QUOTA_WAIT = 2.0  # A site that has refused everything for longer counts requests in windows.
LONGEST_WAIT = 70.0  # A site that refuses everything for longer than a minute's quota would is not pacing.


class Pacing:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._exits: OrderedDict[ExitPace, Hashable] = OrderedDict()  # with keys, least recently used first
        self.held: dict[tuple[str, Upstream, str], float] = {}  # until when, by site, upstream and digits

    def hold(self, site: Site, attempt: Attempt, seconds: float, now: float) -> None:
        """A session or a lease ignores blocks, so the `Retry-After` that it was given is kept here."""
        if attempt.exit:
            wait = min(seconds, self._env.rules.cooldown.site_max)
            self.held[site.name, attempt.upstream, attempt.exit] = now + wait

    def free_at(self, job: Job, upstream: Upstream) -> float:
        """When the upstream may next be asked for a site that has a pace."""
        pace = job.site.pace
        if (exit := pace.exits.get(_key(job, upstream, job.session.pin.exit if job.session else ""))) is None:
            return 0.0
        free_at = exit.sent_at + (pace.gap / _head_start(pace) if exit is pace.quickest else pace.gap)
        if exit.refusals:
            rest = max(pace.gap, SHORTEST_REST) * 2 ** (exit.refusals - 1)
            free_at = max(free_at, exit.refused_at + rest)
        return free_at if upstream.changes_exit else max(free_at, pace.next_at)

    def began(self, job: Job, attempt: Attempt, now: float) -> None:
        if (key := _key(job, attempt.upstream, attempt.exit)) is None:
            return
        pace = job.site.pace
        exit = pace.exits.get(key) or self._add(pace, key, now)
        self._exits.move_to_end(exit)
        idle = now - exit.sent_at
        # A wait for a quota is part of the exit's rate.
        if idle > IDLE + 2 * pace.gap and not (exit.refusals or pace.refused_since):
            exit.since, exit.served = now, 0
        exit.sent_at, exit.sent, attempt.paced = now, exit.sent + 1, exit
        if pace.gap:
            attempt.gap, exit.was_held = pace.gap, job.queued or idle < HELD * pace.gap
            spacing = SPREAD * pace.gap / len(pace.exits)
            late = 2 * spacing + TIMER_ERROR  # Turns that are this late are made up for.
            pace.next_at = max(pace.next_at, now - late) + max(spacing, _pause(pace))

    def _add(self, pace: Pace, key: Hashable, now: float) -> ExitPace:
        exit = pace.exits[key] = ExitPace(pace, now)
        self._exits[exit] = key
        return exit

    def sent(self, exit: ExitPace, now: float) -> None:
        exit.sent_at = now

    def served(self, site: Site, attempt: Attempt, now: float) -> None:
        pace, exit = site.pace, attempt.paced
        if exit and pace.gap:
            if pace.refused_since and attempt.began > pace.refused_since:
                _resume(pace, exit, attempt, pace.refused_at - pace.refused_since, now)
            self._speed_up(site, exit, now)
        pace.pages, pace.served_at = pace.pages + 1, now
        if exit is None:
            return
        if exit.refusals and attempt.began > exit.refused_at:
            exit.refusals, exit.slowdown = 0, None
            exit.since, exit.served = attempt.began, -1  # Its rate is measured anew, from after this page.
        exit.served, exit.has_served = exit.served + 1, True
        if exit.served > AVERAGED:
            exit.since, exit.served = (exit.since + now) / 2, exit.served // 2

    def _speed_up(self, site: Site, exit: ExitPace, now: float) -> None:
        pace = site.pace
        pace.refusals *= 1 - 1 / (RECENT * _size(pace))
        pace.gap *= _left_after(now - max(pace.served_at, pace.slowed_at))
        if exit.was_held:  # Only a page that waited for its turn shows that the gap is long enough.
            # A limit takes a few pages from each exit to show, however long the gap is.
            seconds = min(pace.gap / pace.probe_slowness, PROBE_SECONDS / 2) / max(1, len(pace.exits))
            progress = min(1 / PROBE_PAGES, seconds / PROBE_SECONDS)
            pace.progress = min(1, pace.progress + progress)
            pace.gap *= 1 - progress * (
                TAKE_BACK * _step(pace, pace.refusals) + FULL_SPEED * pace.progress**2
            )
        if pace.gap < SHORTEST_GAP:
            self._forget(site)

    def confirm_quota(self, pace: Pace, quota: Quota) -> None:
        """Spread it over the time that it lasted. Its 429s come that late, so probing must be slow."""
        pace.gap, pace.probe_slowness = (
            (1 + STEP) * quota.gap,
            max(pace.probe_slowness, QUOTA_SLOWNESS * quota.wait),
        )
        pace.quota, pace.refusals = None, 0.0

    def is_banned(self, exit: ExitPace, attempt: Attempt, now: float) -> bool:
        """Whether a 429 means "not you": it came at once, or at a pace that other exits are allowed."""
        if not exit.refusals or attempt.began < exit.refused_at:
            return exit.sent == 1 and not exit.has_served
        pace = exit.pace
        others_are_allowed = pace.pages - exit.pages_before > len(pace.exits) * (exit.served + 2)
        return others_are_allowed or not exit.has_served or now > pace.served_at + LONGEST_WAIT

    def refused(self, site: Site, attempt: Attempt, now: float) -> Slowdown | None:
        """An exit that is refused again while others are served only rests for longer."""
        pace, exit = site.pace, attempt.paced
        assert exit
        is_first, slowdown = not exit.refusals, None
        if attempt.began < exit.refused_at:  # It was under way at the last refusal.
            return None
        if is_first or pace.served_at < exit.refused_at:
            slowdown = self._slow_down(site, _longer_gap(pace, exit, attempt, now), now)
            pace.quickest = exit
        else:
            exit.refusals = min(exit.refusals + 1, MAX_RESTS)
        if is_first:
            exit.refusals, exit.pages_before, exit.slowdown = 1, pace.pages, slowdown
        exit.refused_at = now
        if pace.lone and lone.is_mistaken(pace.lone, pace.gap, pace.pages):
            self._forget(site)
        return slowdown

    def refused_endpoint(self, job: Job, attempt: Attempt, times: int, now: float) -> Slowdown | None:
        """A 429 to a request that was to have an exit of its own. Its URL has had that many in a row."""
        pace = job.site.pace
        if not (pace.pages and lone.may_be_one_address(attempt.upstream)) or (pace.lone and pace.lone.gap):
            return None
        pace.lone = pace.lone or Lone()
        lone.weigh(pace.lone, times, pace.pages, now)
        if not pace.lone.gap:
            return None
        key = _key(job, attempt.upstream, attempt.exit)
        exit = pace.exits.get(key) or self._add(pace, key, now)
        exit.sent_at, exit.has_served = now, True
        return self._slow_down(job.site, pace.lone.gap, now)

    def _slow_down(self, site: Site, gap: float, now: float) -> Slowdown:
        pace = site.pace
        old, pace.gap = pace.gap or gap, max(pace.gap, gap)
        pace.refusals, pace.slowdowns, pace.progress = pace.refusals + 1, pace.slowdowns + 1, 0.0
        if not pace.refused_since:
            pace.refused_since, pace.first_gap = now, pace.gap
        pace.slowed_at, pace.quota = now, None
        pace.next_at = now + _pause(pace)
        self._env.emit(PaceChanged(site.name, pace.gap))
        return Slowdown(pace.gap / old)

    def undo(self, site: Site, exit: ExitPace | None, slowdown: Slowdown | None) -> None:
        """The exit's refusals were not about the pace, so the slowdown that they caused is undone."""
        pace = site.pace
        if exit:
            exit.refusals = 0
        if slowdown and slowdown.factor:
            pace.gap, pace.slowdowns, slowdown.factor = pace.gap / slowdown.factor, pace.slowdowns - 1, 0.0
            pace.refusals = max(0, pace.refusals - 1)
            if pace.slowdowns <= 0:
                self._forget(site)

    def restore(self, site: Site, gap: float, at: float) -> None:
        """Take in a pace from the store."""
        pace, now = site.pace, self._env.clock()
        if (gap := gap * _left_after(now - at)) >= SHORTEST_GAP:
            pace.gap, pace.slowed_at, pace.slowdowns = gap, now, pace.slowdowns + 1

    def expire(self, now: float) -> None:
        self.held = {key: until for key, until in self.held.items() if until > now}
        while oldest := next(iter(self._exits), None):
            if len(self._exits) <= MAX_EXITS and now < oldest.sent_at + EXIT_MEMORY + oldest.pace.gap:
                break
            del oldest.pace.exits[self._exits.pop(oldest)]

    def _forget(self, site: Site) -> None:
        pace = site.pace
        pace.gap, pace.probe_slowness = 0.0, 1.0
        pace.refused_since, pace.refusals, pace.slowdowns = None, 0.0, 0
        if pace.lone and pace.lone.gap:
            lone.release(pace.lone)
        self._env.emit(PaceChanged(site.name, 0.0))


def _longer_gap(pace: Pace, exit: ExitPace, attempt: Attempt, now: float) -> float:
    """It goes by the gap that the request was sent at, so those that are refused together do not multiply."""
    allowed, is_measured = _allowed(exit, attempt), exit.served >= MEASURED
    if pace.refused_since and attempt.began > pace.refused_since:  # Nothing is served.
        may_be_quota = now > pace.refused_since + QUOTA_WAIT
        return pace.gap if may_be_quota else min(allowed, BLIND_STEP * pace.gap)
    if not attempt.gap:
        return BLIND_STEP * (allowed if is_measured else max(allowed, attempt.answer_time))
    # An exit that was much quicker used up a quota earlier, which says nothing against this gap.
    return min(attempt.gap * (1 + _step(pace, pace.refusals + 1)), MOST_OVER_MEASURED * allowed)


def _size(pace: Pace) -> float:
    """A small pool has few requests under way, so it can afford to find its gap in small steps."""
    return min(max(len(pace.exits) / FULL_POOL, SMALLEST_SIZE), 1)


def _step(pace: Pace, refusals: float) -> float:
    return min(STEP * refusals, MAX_STEP * _size(pace))


def _head_start(pace: Pace) -> float:
    """The quickest exit leads most when the gap is least sure: in quick probing, and after many 429s."""
    doubt = pace.progress**2 + _step(pace, max(0, pace.refusals - 1))
    return 1 + doubt * min(1, (len(pace.exits) - 1) / FULL_POOL)


def _pause(pace: Pace) -> float:
    """Between two requests from any exits, from a 429 until the next page."""
    if not pace.refused_since:
        return 0.0
    return min(
        max(STEP * pace.refusals * pace.gap, (pace.refused_at - pace.refused_since) / 2), LONGEST_PAUSE
    )


def _resume(pace: Pace, exit: ExitPace, attempt: Attempt, wait: float, now: float) -> None:
    if wait > QUOTA_WAIT and exit.served >= MEASURED:
        pace.gap, pace.quota = pace.first_gap, Quota(_allowed(exit, attempt), wait, now)
    else:
        pace.probe_slowness = max(1, SLOWNESS_KEPT * pace.probe_slowness)
    pace.refused_since = None


def _left_after(seconds: float) -> float:
    """The share of a gap that has not worn off."""
    return float(0.5 ** (seconds / HALF_LIFE))


def _allowed(exit: ExitPace, attempt: Attempt) -> float:
    """The exit's average gap between pages lately."""
    return max((max(attempt.began, attempt.sent_at) - exit.since) / (exit.served + 1), SHORTEST_GAP)


def _key(job: Job, upstream: Upstream, digits: str) -> Hashable:
    """An endpoint has an address for each session, and a new one for each request without a session."""
    known = job.site.pace.lone
    if not upstream.changes_exit or (known and known.gap and lone.may_be_one_address(upstream)):
        return upstream.exit_ip or upstream.id
    if job.session is None:
        return job.options.lease
    follows_digits = upstream.spec.rotating or "session" in upstream.placeholders
    return upstream.id, job.session.name, digits if follows_digits else None
