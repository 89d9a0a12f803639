"""Who is asked a question, and what the answers show."""

import pytest

from gateway.policy.model.breaker import State
from gateway.policy.model.failures import Failure, Kind, Stage
from gateway.policy.model.results import Answer, Page, Question
from gateway.policy.model.rules import PoolRule
from gateway.policy.model.upstream import Standing
from tests.policy.bench import Bench, specs

FAILS, PAGE = Answer(True, page=Page(502, 0, 0)), Answer(False, page=Page(200, 100, 0))
VERIFIES = Answer(True, "real")


def suspected(result=lambda request: request.page(size=900), usual=lambda request: request.page(), **options):
    """The first upstream's results stand out. Returns the questions that are due."""
    user = options.pop("user", "")
    bench = Bench(
        [*specs(1, **options), *specs(5, first=1), *specs(1, first=6, pool="paid")],
        pools={"paid": PoolRule(1.0)},
    )
    for upstream in bench.upstreams[1:] * 3:
        usual(bench.start(upstream))
    for _ in range(5):
        result(bench.start(bench.upstreams[0], user=user))
    return bench, bench.engine.questions.due()


def page_of_its_url(request):
    return request.page(url=id(request.job), digest=id(request.job))


def same_page_for_any_url(request):
    page_of_its_url(request.bench.start(request.bench.upstreams[1]))
    return request.page(url=id(request.job))


@pytest.mark.parametrize(
    "results",
    [
        (lambda request: request.page(size=900), lambda request: request.page()),
        (same_page_for_any_url, page_of_its_url),
        (lambda request: request.page(digest=id(request.job)), lambda request: request.page()),
        (lambda request: request.transfer(), lambda request: request.open(0.2).transfer()),
        (lambda request: request.page(302), lambda request: request.page()),
        (lambda request: request.transfer(handshake=900), lambda request: request.transfer()),
        (lambda request: request.succeed(), lambda request: request.succeed(seconds=0.2)),
    ],
)
def test_an_upstream_that_stands_out_is_asked_once_in_ten_minutes(results):
    bench, [(upstream, question)] = suspected(*results)
    assert (upstream, question.host, upstream.health.state) == (
        bench.upstreams[0],
        "site.test",
        State.ELIGIBLE,
    )
    bench.engine.attribution.questioned(upstream, question, FAILS, [])
    for _ in range(9):
        results[0](bench.start(upstream))
    assert bench.engine.questions.due() == []


@pytest.mark.parametrize("options", [{"pool": "paid"}, {"rotating": True}, {"pool": "alone"}])
def test_priced_rotating_and_lone_upstreams_are_not_asked(options):
    assert suspected(lambda request: request.page(502), **options)[1] == []


def pause_its_account(bench, upstream):
    bench.engine.accounts.trip(upstream.account, Failure(Kind.PROXY_AUTH, Stage.HANDSHAKE, ""), bench.now)


@pytest.mark.parametrize("withhold", [Bench.lease, pause_its_account])
def test_one_that_is_leased_or_paused_is_not_asked_again(withhold):
    bench, [(upstream, question)] = suspected(username="al")
    bench.engine.attribution.questioned(upstream, question, PAGE, [FAILS])
    bench.wait(60)
    withhold(bench, upstream)
    assert bench.engine.questions.due() == []


def test_questions_are_rationed():
    bench = Bench(specs(201))
    bench.prove(*bench.upstreams[:60])
    assert (len(bench.engine.questions.due()), bench.engine.questions.count) == (50, 50)
    bench.wait(1)
    assert len(bench.engine.questions.due()) == 5


def test_peers_are_asked_after_a_wrong_answer_and_not_after_a_right_one_or_none():
    bench, [(_, question)] = suspected()
    needs = [
        bench.engine.questions.needs_peers(question, each)
        for each in (Answer(False), FAILS, Answer(True), None)
    ]
    assert needs == [True, False, False, False]


def test_peers_are_others_that_are_free_to_ask():
    bench, _ = suspected()
    assert set(bench.engine.search.peers_of(bench.upstreams[0], 9)) == set(bench.upstreams[1:6])


@pytest.mark.parametrize(
    ("answer", "peers", "cools"),
    [
        (PAGE, [FAILS, FAILS, PAGE], True),
        (PAGE, [FAILS, PAGE, PAGE], False),
        (PAGE, [], False),
        (FAILS, [PAGE, PAGE], False),
        (None, [FAILS], False),
        (Answer(False, "own"), [VERIFIES], True),
        (Answer(False, "own"), [Answer(False, "the site's")] * 2, True),
        (Answer(False, "own"), [Answer(False, "one"), Answer(False, "another")], False),
    ],
)
def test_a_wrong_answer_counts_only_if_most_peers_answer_otherwise(answer, peers, cools):
    bench, [(upstream, question)] = suspected()
    bench.engine.attribution.questioned(upstream, question, answer, peers)
    assert (upstream.health.reason == Kind.WRONG_ANSWER) == cools


def test_one_that_failed_is_asked_again_before_any_client_is_sent_through_it():
    bench, [(upstream, question)] = suspected()
    questions = bench.engine.questions
    for level, answer in (1, PAGE), (2, None):
        bench.engine.attribution.questioned(upstream, question, answer, [FAILS])
        assert (upstream.health.level, questions.due()) == (level, [])
        assert upstream.health.detail == "it answered 200 for a host that does not exist, unlike its peers"
        bench.wait(120)
        assert (upstream.standing, questions.due()) == (Standing.COOLING, [(upstream, question)])
    bench.engine.attribution.questioned(upstream, question, FAILS, [])
    assert bench.start().page().upstream.health.state is State.ELIGIBLE is upstream.health.state


def test_enable_ends_a_failed_question():
    bench, [(upstream, question)] = suspected()
    bench.engine.attribution.questioned(upstream, question, PAGE, [FAILS])
    bench.engine.set_disabled(upstream, False)
    assert (bench.engine.questions.due(), upstream.standing) == ([], Standing.READY)


@pytest.mark.parametrize(
    ("status", "own", "peer", "is_own"),
    [
        (403, (403, 1), 502, True),
        (403, (403, 1), 403, False),
        (403, (502, 100), 502, False),
        (502, (502, 100), 502, True),
        (502, (502, 1), 502, False),
    ],
)
def test_an_error_that_it_gives_for_any_host_is_its_own_until_it_gives_a_page(status, own, peer, is_own):
    bench, [(upstream, question)] = suspected(lambda request: request.page(status), user="session-a")
    answer = Answer(True, page=Page(*own, 0))
    assert bench.engine.questions.needs_peers(question, answer) == (status == own[0] == 403)
    peers = [Answer(True, page=Page(peer, 0, 0)), Answer(True)]
    bench.engine.attribution.questioned(upstream, question, answer, peers)
    assert (upstream.trust.own_error is not None) == is_own
    bench.start(upstream).page()
    assert upstream.trust.own_error is None


@pytest.mark.parametrize(("size", "login", "asked"), [(201, None, 1), (200, None, 0), (201, "al", 0)])
def test_each_upstream_of_a_long_public_list_is_asked_once(size, login, asked):
    bench, due = Bench(specs(size, username=login)), []
    for _ in range(3):
        bench.start(bench.upstreams[0]).page()
        due += bench.engine.questions.due()
        bench.wait(600)
    assert len(due) == asked


def test_once_one_has_answered_wrongly_the_others_are_asked_too():
    bench, [(upstream, question)] = suspected()
    bench.engine.attribution.questioned(upstream, question, PAGE, [FAILS])
    bench.start(bench.upstreams[1]).page()
    assert [asked for asked, _ in bench.engine.questions.due()] == [bench.upstreams[1]]


def test_outside_a_session_a_5xx_for_any_host_is_only_what_proxies_say_of_a_site_that_is_down():
    bench, [(upstream, question)] = suspected(lambda request: request.page(502))
    bench.engine.attribution.questioned(upstream, question, Answer(True, page=question.page), [])
    assert upstream.trust.own_error is None


def test_one_that_is_leased_while_its_question_waits_is_not_asked():
    bench, [(upstream, question)] = suspected()
    bench.wait(600)
    bench.engine.questions.suspect(upstream, question, bench.now)
    bench.lease(upstream)
    assert bench.engine.questions.due() == []


def test_one_that_has_just_been_asked_is_not_asked_again():
    bench, [(upstream, question)] = suspected()
    bench.wait(5)
    bench.engine.questions.suspect(upstream, question, bench.now)
    assert bench.engine.questions.due() == []


def test_a_failed_question_is_forgotten_if_it_cannot_be_asked_again():
    bench, [(upstream, question)] = suspected()
    bench.wait(600)
    upstream.trust.failed_question = question
    bench.engine.questions.suspect(upstream, question, bench.now)
    bench.lease(upstream)
    bench.engine.questions.due()
    assert upstream.trust.failed_question is None


def test_one_that_is_disabled_for_wrong_answers_is_still_asked_in_place_of_a_probe():
    bench = Bench(specs(5))
    wrong, seen = bench.prove()[0], set()
    question, peers = Question("site.test", "site.test", 443, None, False), [Answer(True, 1)] * 3
    bench.engine.attribution.questioned(wrong, question, Answer(False, 2), peers)
    for _ in range(200):
        bench.wait(30)
        for upstream, asked in bench.engine.questions.due():
            bench.engine.attribution.questioned(upstream, asked, Answer(False, 2), peers)
        seen.add(wrong.health.state)
        assert wrong.standing is Standing.COOLING
    assert State.DISABLED in seen
