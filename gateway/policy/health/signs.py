"""What is notable about one result. `quality.py` decides whether that is rare enough to matter."""

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Blame, Stage
from gateway.policy.model.job import Job, Site
from gateway.policy.model.results import Page, Signs, Transfer

NO_SIGNS = Signs()
SLOW = "was far slower than a page should be"
MISSING = (404, 410)
QUICK = 0.5  # times the usual time. An upstream this quick may not be asking the target at all.
NOISE = 0.002
SMALL = 64 * 1024  # This stands for a site's usual size until that is known.


def of_page(page: Page, attempt: Attempt, job: Job) -> Signs:
    site, error = job.site, attempt.failure
    # No upstream can forge a page that came through our own TLS.
    faults, oddities = NO_SIGNS if job.server_name else _of_content(page, attempt, site)
    if page.status >= 400 and page.status not in MISSING and not (error and error.blame is Blame.BLOCK):
        faults += (f"answered {page.status}",)
    elif page.status >= 300 and page.status != 304:
        oddities += (f"answered {page.status}",)
    if page.waited and page.waited > site.slow_after and page.size < 2 * (site.baseline.size.value or SMALL):
        faults += (SLOW,)
    return Signs(faults, oddities) if faults or oddities else NO_SIGNS


def _of_content(page: Page, attempt: Attempt, site: Site) -> tuple[tuple[str, ...], tuple[str, ...]]:
    faults: tuple[str, ...] = ()
    oddities, trust, size = _of_speed(attempt, site), attempt.upstream.trust, page.size
    own, latest, usual_size = trust.last_page, site.baseline.last_page, site.baseline.size.value
    is_usual_size = usual_size / 2 < size < usual_size * 2
    if not is_usual_size and usual_size and page.status == 200:
        oddities += ("gave a page of an unusual size",)
    if own and own.digest == page.digest and own.size == size > 0 and page.status < 300:
        # A page that shows the exit's address is the same on many sites too, but has the usual size.
        if not is_usual_size and site.name != trust.last_site:
            faults += ("gave the same page for another site",)
        elif page.url != own.url and (latest is own or not latest or latest.digest != page.digest):
            oddities += ("gave the same page for another URL",)
    if latest and latest.url == page.url and latest.digest != page.digest and page.status == 200:
        oddities += ("gave another page than the last for the same URL",)
    return faults, oddities


def of_transfer(transfer: Transfer, attempt: Attempt, site: Site, now: float) -> Signs:
    usual_size, usual_handshake = site.baseline.size.value or SMALL, site.baseline.handshake.value
    faults: tuple[str, ...] = ()
    oddities = _of_speed(attempt, site)
    if usual_handshake and abs(transfer.handshake - usual_handshake) > 32:
        oddities += ("gave a TLS handshake of an unusual size",)
    if transfer.closed:
        if not transfer.received:
            faults += ("carried nothing after the TLS handshake",)
        if transfer.cut:
            faults += ("cut the tunnel early" if transfer.received < usual_size / 2 else "cut the tunnel",)
        elif transfer.is_in_pieces and is_lagging(transfer, site, now - site.slow_after):
            faults += (SLOW,)  # Its client has given up.
    elif is_lagging(transfer, site, now - site.slow_after / 2):
        faults += (SLOW,)
    return Signs(faults, oddities) if faults or oddities else NO_SIGNS


def is_lagging(transfer: Transfer, site: Site, since: float) -> bool:
    """Whether the client has waited all that time for an answer that has not begun, or that trickles."""
    if transfer.is_unused or transfer.client_at >= since:
        return False
    is_silent = transfer.upstream_at <= transfer.client_at or not transfer.sent
    return is_silent or (
        transfer.upstream_at > since and transfer.received < (site.baseline.size.value or SMALL)
    )


def _of_speed(attempt: Attempt, site: Site) -> tuple[str, ...]:
    opening = site.medians.get(Stage.HANDSHAKE)
    opened_quickly = opening is not None and 0 < attempt.open_time < QUICK * opening.value - NOISE
    answered_quickly = attempt.answer_time < QUICK * site.usual_wait - NOISE
    return ("was far quicker than its peers",) if opened_quickly or answered_quickly else ()
