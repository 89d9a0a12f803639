"""Decrypted requests that belong to one login, and the challenges that a session meets."""

import pytest

from gateway.policy.affinity import logins
from gateway.policy.model.events import SessionChanged
from gateway.policy.model.rules import SiteRule
from gateway.policy.model.session import Login, Pin, Visitor
from tests.policy.bench import Bench, specs


@pytest.fixture
def bench():
    return Bench([*specs(4), *specs(1, first=4, pool="dc", tier=2)], strategy="round_robin")


def login_of(bench, cookies="", authorization=None, host="site.test"):
    return bench.engine.logins.find(bench.job(host), authorization, cookies, Pin())


def visit(bench, cookies="", sets=(), *, form=b"", path="/", to=(), visitor=None, token=None, **request):
    """A decrypted request, whose answer sets those cookies and may redirect."""
    logins, visitor = bench.engine.logins, visitor or Visitor(Login("connection,a"))
    probe = bench.job()
    logins.assign(probe, visitor, path, token, cookies)
    request = bench.start(login=probe.login, server_name="site.test", **request)
    bench.engine.served(request.job, request.attempt)
    if logins.may_change(request.job, visitor):
        logins.note(request.job, visitor, form, cookies, {b"set-cookie": list(sets), b"location": to}.get)
    return request.succeed()


def log_in(bench, *cookies, **request):
    return visit(bench, sets=cookies, method="POST", **request)


def test_a_cookie_that_a_post_was_given_keeps_the_exit_of_that_post_on_the_whole_domain(bench):
    exit = log_in(bench, "sid=alice; Path=/", "remember=yes").upstream
    assert {visit(bench, cookies).upstream for cookies in ["a=1; sid=alice", "remember=yes"] * 3} == {exit}
    assert login_of(bench, "remember=yes") == login_of(bench, "sid=alice", host="www.site.test")
    assert login_of(bench, "sid=bob") is login_of(bench, "sid=alice", host="other.test") is None


def test_a_login_is_settled_from_its_post_and_later_moves_as_a_session_does(bench):
    exit = log_in(bench, "sid=alice").upstream
    request = bench.start(login=login_of(bench, "sid=alice"))
    assert request.fail().retry().upstream is exit
    moved = request.fail().retry().succeed().upstream
    assert visit(bench, "sid=alice").upstream is moved is not exit


def test_a_renewed_cookie_keeps_the_login_and_other_cookies_change_nothing(bench):
    log_in(bench, "sid=1", "deleted=")
    visit(bench, "sid=1", ["sid=2", "track=1"])
    assert login_of(bench, "sid=2") == login_of(bench, "sid=1") is not None
    assert login_of(bench, "track=1; deleted=") is None


def test_a_value_that_the_site_gives_to_anyone_is_no_login(bench):
    log_in(bench, "sid=1", "theme=dark")
    visit(bench, "sid=1", ["theme=dark"])
    assert login_of(bench, "theme=dark")
    visit(bench, sets=["theme=dark"])
    assert login_of(bench, "theme=dark") is None


def test_a_cookie_that_every_account_has_does_not_join_them(bench):
    exits = {name: log_in(bench, "in=1", f"sid={name}").upstream for name in ("alice", "bobby")}
    assert {name: visit(bench, f"in=1; sid={name}").upstream for name in exits} == exits


@pytest.mark.parametrize("header", ["Bearer {who}", 'Digest username="{who}", nc={n}'])
def test_authorization_is_a_login_that_is_settled_by_its_first_answer(bench, header):
    found = [login_of(bench, "", header.format(who=who, n=n)) for n, who in enumerate("aab")]
    assert found[0] == found[1] != found[2]
    request = bench.start(login=found[0])
    assert request.upstream is not request.fail().next().upstream
    assert bench.job(login=found[2]).session.first_site is None


@pytest.mark.parametrize("user", ["session-a", "lease-x", ""])
def test_sessions_leases_and_sites_that_rotate_otherwise_have_no_logins(bench, user):
    bench.load(specs(4), other_sites=SiteRule(rotate="auto" if user else "request"))
    bench.lease(bench.upstreams[0])
    log_in(bench, "sid=1", user=user)
    assert login_of(bench, "sid=1") is None


def test_past_the_cap_the_cookie_that_was_used_longest_ago_is_forgotten(bench, monkeypatch):
    monkeypatch.setattr(logins, "MAX_COOKIES", 2)
    for cookie in "sid=1", "sid=2", "sid=3":
        log_in(bench, cookie)
        visit(bench, "sid=1")
    assert [bool(login_of(bench, f"sid={n}")) for n in (1, 2, 3)] == [True, False, True]


def test_a_login_is_never_stored_nor_claimed(bench):
    bench.env.shared = True
    login = Login("login,a")
    assert bench.serve(login=login) is not bench.serve(login=login, user="pool-dc")
    assert not bench.take(SessionChanged)


def test_a_connections_own_session_ends_with_it(bench):
    bench.serve(login=Login("connection,a"))
    for name in "connection,a", "connection,unused":
        bench.engine.sessions.forget(name)
    assert (len(bench.engine.sessions), bench.engine.sessions.pinned) == (0, 0)


def test_a_post_through_an_endpoint_has_an_exit_that_its_login_can_keep():
    bench = Bench(specs(1, username="al[-{session}]"))
    credentials = log_in(bench, "sid=1").attempt.credentials
    assert visit(bench, "sid=1").attempt.credentials == credentials != ("al", "")


@pytest.mark.parametrize("client", [None, "Basic app"])
def test_the_first_token_after_a_post_keeps_its_exit_and_has_connections_of_its_own(bench, client):
    visitor = Visitor(Login("connection,a"))
    log_in(bench, "sid=other")
    post = log_in(bench, visitor=visitor, token=client).attempt
    visit(bench, visitor=visitor)
    first, again, other = (visit(bench, visitor=visitor, token=f"Bearer {who}").attempt for who in "aab")
    assert post.upstream is first.upstream is again.upstream is not other.upstream
    assert post.exit != first.exit == again.exit


def page(bench, url=1, **request):
    return bench.start(**{"user": "session-a", "server_name": "site.test", "url": url} | request)


def is_block(request, status=403):
    return request.bench.block_on(request.refuse(status).upstream).until is not None


def test_a_sessions_challenge_is_a_block_only_when_it_comes_again(bench):
    first, beside = page(bench), page(bench, 2)
    assert [is_block(first), is_block(beside), is_block(page(bench))] == [False, False, True]


@pytest.mark.parametrize(("passed", "wait", "blocks"), [(1, 0, False), (2, 0, True), (2, 301, False)])
def test_a_challenge_is_forgotten_once_its_page_is_served_or_after_five_minutes(bench, passed, wait, blocks):
    page(bench).refuse()
    page(bench, passed).succeed()
    bench.wait(wait)
    assert is_block(page(bench)) == blocks


def test_no_browser_can_pass_a_block_status_or_a_plain_sites_challenge(bench):
    bench.load(specs(4), other_sites=SiteRule(block_statuses=frozenset([451])))
    assert is_block(page(bench), 451)
    assert is_block(page(bench, 2, user="session-b", server_name=None))
    assert is_block(page(bench, 0, user="session-c"), 429)


@pytest.mark.parametrize(
    ("rotate", "user", "authorization", "cookies", "is_tied", "kind"),
    [
        ("auto", "", "Bearer a", "", False, "login"),
        ("auto", "", None, "sid=1", False, "login"),
        ("auto", "", "NTLM a", "", True, "connection"),
        ("connection", "", None, "", False, "connection"),
        ("request", "", "Bearer a", "", False, None),
        ("connection", "session-a", None, "", False, None),
        ("connection", "lease-x", None, "", False, None),
    ],
)
def test_which_requests_keep_an_exit(bench, rotate, user, authorization, cookies, is_tied, kind):
    log_in(bench, "sid=1")
    bench.load(specs(4), other_sites=SiteRule(rotate=rotate))
    bench.lease(bench.upstreams[0])
    job = bench.job(user=user)
    bench.engine.logins.assign(job, Visitor(Login("connection,a"), is_tied), "/", authorization, cookies)
    assert (job.login and job.login.name.partition(",")[0]) == kind


def test_logins_through_one_upstream_have_digits_of_their_own_to_keep_their_connections_apart():
    bench = Bench(specs(2))
    pins = {log_in(bench, f"sid={n}", via=bench.upstreams[0]).job.login.pin for n in range(2)}
    assert len(pins) == 2


@pytest.mark.parametrize(
    ("form", "is_login"),
    [
        (b"user=a&password=b", True),
        (b'{"Pwd": 1}', True),
        (b"u%5Bpassword%5D=1", True),
        (b"q=compass=", False),
    ],
)
def test_the_cookies_that_a_password_was_sent_with_are_a_login(bench, form, is_login):
    visit(bench, "sid=1", form=form, method="POST")
    assert bool(login_of(bench, "sid=1")) == is_login


@pytest.mark.parametrize(("path", "is_login"), [("/back?code=1", True), ("/other", False)])
@pytest.mark.parametrize("location", ["https://site.test/back?code=1#top", "back?code=1"])
def test_a_cookie_that_is_set_in_the_redirects_after_a_password_is_a_login(bench, location, path, is_login):
    visitor = Visitor(Login("connection,a"))
    exit = visit(bench, form=b"password=b", to=[location], visitor=visitor, method="POST").upstream
    visit(bench, sets=["sid=1"], path=path, visitor=visitor)
    visit(bench, sets=["track=1"], path=path, visitor=visitor)
    assert ({visit(bench, "sid=1").upstream for _ in range(4)} == {exit}) == is_login
    assert login_of(bench, "track=1") is None


@pytest.mark.parametrize(
    ("method", "form", "to"),
    [("POST", b"q=1", ["/back"]), ("POST", b"password=b", []), ("GET", b"password=b", ["/back"])],
)
def test_with_no_cookie_only_a_password_that_is_posted_and_redirected_starts_a_login(bench, method, form, to):
    log_in(bench, "sid=other")
    assert visit(bench, form=form, to=to, method=method).job.login is None


@pytest.mark.parametrize(("method", "is_login"), [("POST", True), ("GET", False)])
def test_a_logins_redirects_add_cookies_to_it_only_after_a_post(bench, method, is_login):
    visitor, login = Visitor(Login("connection,a")), log_in(bench, "sid=1").job.login
    visit(bench, "sid=1", form=b"password=b", to=["/back"], visitor=visitor, method=method)
    visit(bench, "sid=1", ["more=1"], path="/back", visitor=visitor)
    assert login_of(bench, "more=1") == (login if is_login else None)


def test_a_cookie_that_is_no_sessions_does_not_become_a_login_with_a_password(bench):
    visit(bench, "consent=yes-to-everything; PHPSESSID=1", form=b"password=b", method="POST")
    assert login_of(bench, "consent=yes-to-everything") is None
    assert login_of(bench, "PHPSESSID=1")


def test_sites_under_one_countrys_suffix_share_no_login(bench):
    log_in(bench, "sid=1", host="login.shop.co.uk")
    assert login_of(bench, "sid=1", host="shop.co.uk")
    assert login_of(bench, "sid=1", host="other.co.uk") is None
