"""How a crawl's requests are shared among sessions, on a clock of our own."""

import pytest

from gateway.client.lanes import FIRST_GAP, LONGEST_GAP, MAX_PACED_SITES, Lane, Lanes


def test_lanes_take_turns():
    lanes, used = Lanes(), []
    lanes.add(3)
    for now in range(6):
        lane, wait = lanes.take("a", now)
        lanes.give_back(lane)
        used.append(lane.session)
        assert wait == 0
    assert len(set(used)) == 3
    assert used[:3] == used[3:]


def test_a_lane_never_carries_two_requests():
    lanes = Lanes()
    lanes.add(2)
    assert len({lanes.take("a", 0)[0] for _ in range(5)}) == 5


def test_a_slowed_lane_waits_only_for_that_site():
    lanes = Lanes()
    lane, _ = lanes.take("a", 0)
    lane.slow_down("a")
    lanes.give_back(lane)
    assert lanes.take("b", 0) == (lane, 0)
    lanes.give_back(lane)
    assert lanes.take("a", 0.05) == (lane, pytest.approx(FIRST_GAP - 0.05))


def test_pace_is_bounded_and_wears_off():
    lane = Lane()
    for _ in range(20):
        lane.slow_down("a")
    assert lane.gaps == {"a": LONGEST_GAP}
    for _ in range(300):
        lane.served("a")
    assert not lane.gaps
    for site in range(2 * MAX_PACED_SITES):
        lane.slow_down(str(site))
    assert len(lane.gaps) == MAX_PACED_SITES
