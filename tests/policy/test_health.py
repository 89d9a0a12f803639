"""The state machine."""

from hypothesis import given
from hypothesis import strategies as st

from gateway.policy import health
from gateway.policy.failures import Failure, Kind, Stage
from gateway.policy.health import UNTOUCHED, State
from gateway.policy.rules import Rules

RULES = Rules()
REFUSED = Failure(Kind.CONNECT_REFUSED, Stage.CONNECT, "")
MOVES = {
    "charge": {(State.ELIGIBLE, State.COOLING), (State.PROBE, State.COOLING), (State.PROBE, State.DISABLED)},
    "wait": {(State.COOLING, State.PROBE), (State.DISABLED, State.PROBE)},
    "succeed": {(state, State.ELIGIBLE) for state in State},
    "disable": {(state, State.DISABLED) for state in State},
    "enable": {(state, State.ELIGIBLE) for state in State},
}
steps = st.tuples(
    st.sampled_from(["charge", "wait"] * 6 + list(MOVES)),
    st.sampled_from([Kind.CONNECT_REFUSED, Kind.PROXY_AUTH, Kind.PROXY_THROTTLED]),
    st.floats(0, 0.999),
)


@given(st.lists(steps, max_size=80))
def test_any_history_makes_only_listed_moves_and_bounded_waits(history):
    now, state = 0.0, UNTOUCHED
    for action, kind, chance in history:
        now += chance * 2000 * (action == "wait")
        old, state = state, {
            "charge": health.charged(state, Failure(kind, Stage.CONNECT, ""), now, RULES, chance),
            "wait": health.ripened(state, now),
            "succeed": health.recovered(state, now, ""),
            "disable": health.disabled(state, now),
            "enable": health.enabled(state, now),
        }[action]  # fmt: skip
        assert state is old or (old.state, state.state) in MOVES[action]
        assert state is old or not old.held_by_operator or action == "enable"
        if state.state is State.COOLING:
            assert 0 < state.until - state.since <= RULES.cooldown.max + 1e-6
        if state.state is State.DISABLED and not state.held_by_operator:
            assert state.until is not None  # nothing is lost for good


def test_cooldowns_double_to_the_maximum_and_then_disable():
    now, state, waits = 0.0, UNTOUCHED, []
    while state.state is not State.DISABLED:
        state = health.charged(health.ripened(state, now), REFUSED, now, RULES, chance=0)
        waits.append(state.until - now)
        now = state.until
    assert waits == [10, 20, 40, 80, 160, 300, 300, 300, 300, 300, 1800]


def test_a_cooldown_ends_at_its_deadline_and_no_sooner():
    cooling = health.charged(UNTOUCHED, REFUSED, 0, RULES, chance=0)
    assert [health.ripened(cooling, now).state for now in (9.999, 10)] == [State.COOLING, State.PROBE]


def test_rejected_credentials_cool_for_the_maximum_and_throttling_briefly():
    kinds = (Kind.PROXY_AUTH, Kind.PROXY_QUOTA, Kind.PROXY_THROTTLED)
    waits = [
        health.charged(UNTOUCHED, Failure(kind, Stage.HANDSHAKE, ""), 0, RULES, 0).until for kind in kinds
    ]
    assert waits == [300, 300, 1]
