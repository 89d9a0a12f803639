"""What is notable about one result. `quality.py` decides whether that is rare enough to matter."""

from gateway.policy.model.attempt import Attempt
from gateway.policy.model.failures import Blame, Stage
from gateway.policy.model.job import Job, Site
from gateway.policy.model.results import NO_SIGNS, Page, Signs, Transfer

SLOW, TRICKLED = "was far slower than a page should be", "trickled"
QUICKER = ("was far quicker than its peers",)
MISSING = (404, 410)
QUICK = 0.5  # times the usual time. An upstream this quick may not be asking the target at all.
NOISE = 0.002
SMALL = 64 * 1024  # This stands for a site's usual size until that is known.


def of_page(page: Page, attempt: Attempt, job: Job) -> Signs:
    site, error = job.site, attempt.failure
    # No upstream can forge a page that came through our own TLS.
    faults, anomalies = NO_SIGNS if job.server_name else _of_content(page, attempt, site)
    if page.status >= 400 and page.status not in MISSING and not (error and error.blame is Blame.BLOCK):
        faults += (f"answered {page.status}",)
    elif page.status >= 300 and page.status != 304:
        anomalies += (f"answered {page.status}",)
    if page.waited and page.waited > site.slow_after and page.size < 2 * (site.baseline.size.value or SMALL):
        faults += (TRICKLED,)
    return Signs(faults, anomalies) if faults or anomalies else NO_SIGNS


def _of_content(page: Page, attempt: Attempt, site: Site) -> tuple[tuple[str, ...], tuple[str, ...]]:
    faults: tuple[str, ...] = ()
    anomalies, trust, size = _of_speed(attempt, site), attempt.upstream.trust, page.size
    own, latest, usual_size = trust.last_page, site.baseline.last_page, site.baseline.size.value
    is_usual_size, usual_headers = usual_size / 2 < size < usual_size * 2, site.baseline.headers.value
    if page.status == 200:
        if usual_size and not is_usual_size:
            anomalies += ("gave a page of an unusual size",)
        if usual_headers and not usual_headers - 2 < page.headers < usual_headers + 2:
            anomalies += ("gave a page with an unusual number of headers",)
        if latest and latest.url == page.url and latest.digest != page.digest:
            anomalies += ("gave another page than the last for the same URL",)
    if own and own.digest == page.digest and own.size == size > 0 and page.status < 300:
        # A page that shows the exit's address is the same on many sites too, but has the usual size.
        if not is_usual_size and site.name != trust.last_site:
            faults += ("gave the same page for another site",)
        elif page.url != own.url and (latest is own or not latest or latest.digest != page.digest):
            anomalies += ("gave the same page for another URL",)
    return faults, anomalies


def of_transfer(transfer: Transfer, attempt: Attempt, site: Site, now: float) -> Signs:
    usual_size, usual_handshake = site.baseline.size.value or SMALL, site.baseline.handshake.value
    faults: tuple[str, ...] = ()
    anomalies = _of_speed(attempt, site)
    if usual_handshake and abs(transfer.handshake - usual_handshake) > 32:
        anomalies += ("gave a TLS handshake of an unusual size",)
    if transfer.closed:
        if not transfer.received:
            faults += ("carried nothing after the TLS handshake",)
        if transfer.cut:
            faults += ("cut the tunnel early" if transfer.received < usual_size / 2 else "cut the tunnel",)
        elif transfer.is_in_pieces and _was_given_up(transfer, site, usual_size, now):
            faults += (TRICKLED,)
    elif is_lagging(transfer, site, now - site.slow_after / 2):
        faults += (TRICKLED if transfer.is_in_pieces else SLOW,)
    return Signs(faults, anomalies) if faults or anomalies else NO_SIGNS


def is_lagging(transfer: Transfer, site: Site, since: float) -> bool:
    """Whether the client has waited all that time for an answer that has not begun, or that trickles."""
    if transfer.is_unused or transfer.client_at >= since:
        return False
    is_silent = transfer.upstream_at <= transfer.client_at or not transfer.sent
    return is_silent or (
        transfer.upstream_at > since and transfer.received < (site.baseline.size.value or SMALL)
    )


def _was_given_up(transfer: Transfer, site: Site, usual_size: float, now: float) -> bool:
    """Whether its client has left an answer that was on course to take longer than `slow_after`."""
    waited = site.slow_after * min(1, max(1 / 3, transfer.received / usual_size))
    return is_lagging(transfer, site, now - waited)


def _of_speed(attempt: Attempt, site: Site) -> tuple[str, ...]:
    opening = site.medians.get(Stage.HANDSHAKE) if attempt.open_time else None
    if opening and attempt.open_time < QUICK * opening.value - NOISE:
        return QUICKER
    return QUICKER if attempt.answer_time < QUICK * site.usual_wait - NOISE else ()
