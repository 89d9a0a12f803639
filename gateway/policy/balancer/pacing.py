"""Learning one pace for a site from the 429s of all its exits, and holding each exit to it.

A 429 lengthens the gap between an exit's requests, a little at first and more if that was not enough. It also
makes the whole site pause, so that few requests are spent on finding out. Pages shorten the gap again, slowly
at first and then faster, so a limit that is raised is soon found.
"""

from collections import OrderedDict
from collections.abc import Hashable

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.environment import Environment
from gateway.policy.model.events import PaceChanged
from gateway.policy.model.job import Job, Site
from gateway.policy.model.pace import ExitPace, Pace, Slowdown
from gateway.policy.model.upstream import Upstream

MAX_EXITS, EXIT_MEMORY = 100_000, 300.0
IDLE = 5.0  # After this long without a request, an exit's earlier ones say nothing of the limit.
AVERAGED = 128  # An exit's rate is taken over at most this many pages.
MEASURED = 6  # and means little until it has had this many
HELD = 1.25  # A request that comes within this many gaps of the last is taken to have waited for its turn.
UNMEASURED_GAP = 2.0  # A few pages and then only 429s are more likely a run of bad URLs than a tiny quota.
FIRST_STEP, SMALL_STEP, LARGE_STEP = 1.3, 1.05, 1.4
TAKE_BACK = 0.15  # A large step may have gone too far, so this share of it is taken back each second.
PROBE, MAX_PROBE = 0.008, 0.3  # After t seconds with no 429, the gap shrinks by PROBE x t² a second.
PAGE_TIME = 0.02  # A page counts for at most this much of those seconds, so refusals stay a small share.
ROUND_TIME = 0.4  # And a page from each exit for at most this much, since a limit takes a few to show.
HALF_LIFE = 1800.0  # of the gap, whatever the traffic
SHORTEST_GAP, SHORTEST_REST, LONGEST_PAUSE = 0.001, 0.1, 1.0
MAX_RESTS = 10  # An exit's rest doubles with each refusal in a row, up to this many.
QUOTA_WAIT = 3.0  # A site that has refused everything for longer counts requests in windows.
LONGEST_WAIT = 70.0  # A site that refuses everything for longer than a minute's quota would is not pacing.
SPREAD = 0.8  # Exits take their turns evenly over this share of the gap, so that few are refused at once.


class Pacing:
    def __init__(self, env: Environment) -> None:
        self._env = env
        self._exits: OrderedDict[Hashable, ExitPace] = OrderedDict()  # the least recently used first
        self.held: dict[tuple[str, Upstream, str], float] = {}  # until when, by site, upstream and digits

    def hold(self, site: Site, attempt: Attempt, seconds: float, now: float) -> None:
        """A session or a lease ignores blocks, so the `Retry-After` that it was given is kept here."""
        if attempt.exit:
            wait = min(seconds, self._env.rules.cooldown.site_max)
            self.held[site.name, attempt.upstream, attempt.exit] = now + wait

    def free_at(self, job: Job, upstream: Upstream) -> float:
        """When the upstream may next be asked for a site that has a pace."""
        pace, exit = job.site.pace, self._exits.get(_key(job, upstream))
        if exit is None:
            return 0.0
        free_at = exit.sent_at + pace.gap
        if exit.refusals:
            rest = max(pace.gap, SHORTEST_REST) * 2 ** (exit.refusals - 1)
            free_at = max(free_at, exit.refused_at + rest)
        return free_at if upstream.changes_exit else max(free_at, pace.next_at)

    def began(self, job: Job, attempt: Attempt, now: float) -> None:
        if (key := _key(job, attempt.upstream)) is None:
            return
        pace, exit = job.site.pace, self._exits.get(key)
        if exit is None or exit.pace is not pace:  # A site that was forgotten comes back with a new pace.
            exit = self._exits[key] = ExitPace(pace, now)
            pace.exits += 1
        self._exits.move_to_end(key)
        idle = now - exit.sent_at
        # A wait for a quota is part of the exit's rate.
        if idle > IDLE + 2 * pace.gap and not (exit.refusals or pace.pause):
            exit.since, exit.served = now, 0
        exit.sent_at, exit.sent, attempt.paced = now, exit.sent + 1, exit
        if pace.gap:
            exit.was_held = job.queued or idle < HELD * pace.gap
            spacing = SPREAD * pace.gap / pace.exits
            late = 2 * spacing + 0.005  # Turns that timers have made this late are made up for.
            pace.next_at = max(pace.next_at, now - late) + max(spacing, pace.pause)

    def sent(self, exit: ExitPace, now: float) -> None:
        exit.sent_at = now

    def served(self, site: Site, attempt: Attempt, now: float) -> None:
        pace, exit = site.pace, attempt.paced
        if exit and pace.gap:
            if pace.pause and attempt.began > pace.refused_at:
                _resume(pace, exit, attempt, now)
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
        # Only a page that waited for its turn shows that the gap is long enough.
        round_time = min(pace.gap / pace.probe_scale, ROUND_TIME) if exit.was_held else 0.0
        seconds = min(PAGE_TIME, round_time / max(1, pace.exits))
        pace.unrefused_for += seconds
        aged = _left_after(now - max(pace.served_at, pace.slowed_at))
        rate = PROBE * pace.unrefused_for**2 + TAKE_BACK * max(0, pace.step - SMALL_STEP)
        pace.gap *= aged * (1 - seconds * min(MAX_PROBE, rate))
        if pace.gap < SHORTEST_GAP:
            self._forget(site)

    def is_banned(self, exit: ExitPace, attempt: Attempt, now: float) -> bool:
        """Whether a 429 means "not you": it came at once, or at a pace that other exits are allowed."""
        if not exit.refusals or attempt.began < exit.refused_at:
            return exit.sent == 1
        pace = exit.pace
        others_are_allowed = pace.pages - exit.pages_before > pace.exits * (exit.served + 2)
        return others_are_allowed or not exit.has_served or now > pace.served_at + LONGEST_WAIT

    def refused(self, site: Site, attempt: Attempt, now: float) -> Slowdown | None:
        """Requests that were under way at the last refusal are part of the same one."""
        pace, exit = site.pace, attempt.paced
        assert exit
        is_first = not exit.refusals
        pace.refusals += 1
        if attempt.began < exit.refused_at:
            return None
        others_were_served = not is_first and pace.served_at > exit.refused_at
        exit.refused_at = now
        if is_first:
            exit.refusals, exit.pages_before = 1, pace.pages
        elif others_were_served:
            exit.refusals = min(exit.refusals + 1, MAX_RESTS)
        if attempt.began < pace.refused_at or others_were_served:
            return None
        slowdown = self._slow_down(pace, exit, attempt, now)
        exit.slowdown = slowdown if is_first else exit.slowdown
        pace.pause = min(max(2 * pace.pause, attempt.answer_time / 2), LONGEST_PAUSE)
        pace.refused_at, pace.next_at = now, now + pace.pause
        self._env.emit(PaceChanged(site.name, pace.gap))
        return slowdown

    def _slow_down(self, pace: Pace, exit: ExitPace, attempt: Attempt, now: float) -> Slowdown:
        allowed, is_measured = _allowed(exit, attempt), exit.served >= MEASURED
        old = pace.gap or (allowed if is_measured else max(allowed, attempt.answer_time))
        if not pace.gap:
            pace.gap = old * FIRST_STEP
        elif pace.served_at < pace.refused_at:  # Nothing is served, so a quota may be used up.
            pace.gap = max(old, allowed if is_measured else min(allowed, UNMEASURED_GAP))
        elif pace.unrefused_for > 1:  # Probing has just passed the limit.
            pace.gap, pace.probe_scale = old * SMALL_STEP, max(1, pace.probe_scale * 0.9)
        else:  # The last step was not enough, and the share that was refused shows by how much.
            excess = 1 + pace.refusals / max(1, pace.pages - pace.pages_before)
            pace.gap = old * min(max(excess, SMALL_STEP), LARGE_STEP)
            if is_measured:
                # An exit that was much quicker used up a quota earlier, which says nothing against this gap.
                at_most = 2 * allowed
                at_least = max(old, min(allowed, LARGE_STEP * old))
                pace.gap = max(at_least, min(pace.gap, at_most))
        pace.slowed_at, pace.unrefused_for, pace.slowdowns = now, 0.0, pace.slowdowns + 1
        pace.refusals, pace.pages_before, pace.step = 0, pace.pages, pace.gap / old
        return Slowdown(pace.step)

    def excuse(self, site: Site, exit: ExitPace, slowdown: Slowdown | None) -> None:
        """The exit's refusals were not about the pace, so the slowdown that they caused is undone."""
        pace, exit.refusals = site.pace, 0
        if slowdown and slowdown.factor:
            pace.gap, pace.slowdowns, slowdown.factor = pace.gap / slowdown.factor, pace.slowdowns - 1, 0.0
            if pace.slowdowns <= 0:
                self._forget(site)

    def restore(self, site: Site, gap: float, at: float) -> None:
        """Take in a pace from the store."""
        pace, now = site.pace, self._env.clock()
        if (gap := gap * _left_after(now - at)) >= SHORTEST_GAP:
            pace.gap, pace.slowed_at, pace.slowdowns = gap, now, pace.slowdowns + 1

    def expire(self, now: float) -> None:
        self.held = {key: until for key, until in self.held.items() if until > now}
        while oldest := next(iter(self._exits.values()), None):
            if len(self._exits) <= MAX_EXITS and now < oldest.sent_at + EXIT_MEMORY + oldest.pace.gap:
                break
            self._exits.popitem(last=False)
            oldest.pace.exits -= 1

    def _forget(self, site: Site) -> None:
        pace = site.pace
        pace.gap, pace.pause, pace.unrefused_for, pace.probe_scale, pace.slowdowns = 0.0, 0.0, 0.0, 1.0, 0
        self._env.emit(PaceChanged(site.name, 0.0))


def _resume(pace: Pace, exit: ExitPace, attempt: Attempt, now: float) -> None:
    """A site that is pausing serves again. The pause halves, and ends once the gap alone is slower."""
    if exit.served >= MEASURED and (wait := pace.refused_at - pace.served_at) > QUOTA_WAIT:
        # A quota has been used up and renewed, which shows its size and how late a 429 comes.
        pace.gap = SMALL_STEP * _allowed(exit, attempt)
        pace.probe_scale = max(pace.probe_scale, 2 * wait)
    pace.pause = pace.pause / 2 if pace.pause * pace.exits > pace.gap else 0.0
    pace.next_at = min(pace.next_at, now + pace.pause)


def _left_after(seconds: float) -> float:
    """The share of a gap that has not worn off."""
    return float(0.5 ** (seconds / HALF_LIFE))


def _allowed(exit: ExitPace, attempt: Attempt) -> float:
    """The exit's average gap between pages lately."""
    return max((max(attempt.began, attempt.sent_at) - exit.since) / (exit.served + 1), SHORTEST_GAP)


def _key(job: Job, upstream: Upstream) -> Hashable:
    """An endpoint has an address for each session, and a new one for each request without a session."""
    if not upstream.changes_exit:
        return job.site.name, upstream.exit_ip or upstream.id
    owner = job.session.name if job.session else job.options.lease
    return owner and (job.site.name, upstream.id, owner)
