"""The rule of leader election, with no server and no clock."""

import math

import pytest

from watcher import ConfigError, Lease
from watcher.cluster.lease.election import Candidate, Members, Term

EPOCH, LATER = "1970-01-01T00:00:00.000000Z", "1970-01-01T00:01:00.500000Z"
HELD = {
    "holderIdentity": "rival",
    "leaseDurationSeconds": 30,
    "acquireTime": EPOCH,
    "renewTime": EPOCH,
    "leaseTransitions": 4,
}


@pytest.fixture
def me():
    return Candidate("me", 14.5)


@pytest.mark.parametrize("spec", [{}, {**HELD, "holderIdentity": ""}, {**HELD, "holderIdentity": "me"}])
def test_lease_that_is_new_released_or_ours_is_free_at_once(me, spec):
    assert me.free_in(spec, 100) == 0


@pytest.mark.parametrize("renewed", [EPOCH, "2999-01-01T00:00:00.000000Z"])
def test_rival_keeps_it_for_its_own_duration_from_when_we_saw_it_whatever_its_clock_says(me, renewed):
    spec = {**HELD, "renewTime": renewed}

    assert [me.free_in(spec, now) for now in (100, 110, 130, 131)] == [30, 20, 0, 0]


def test_renewal_starts_the_count_again(me):
    me.free_in(HELD, 100)

    assert me.free_in({**HELD, "renewTime": LATER}, 129) == 30


def test_lease_without_a_duration_lasts_as_long_as_ours(me):
    assert me.free_in({"holderIdentity": "rival"}, 100) == 14.5


def test_takeover_counts_a_transition_and_keeps_unknown_fields(me):
    assert me.claim({**HELD, "strategy": "other"}, 60.5) == {
        "holderIdentity": "me",
        "leaseDurationSeconds": 15,
        "acquireTime": LATER,
        "renewTime": LATER,
        "leaseTransitions": 5,
        "strategy": "other",
    }


def test_renewal_changes_only_its_time(me):
    first = me.claim({}, 0)

    assert first["leaseTransitions"] == 0
    assert me.claim(first, 60.5) == {**first, "renewTime": LATER}


def test_released_lease_is_free_for_another(me):
    assert Candidate("other", 15).free_in(me.release(me.claim({}, 0), 1), 100) == 0


def test_term_that_was_seen_to_be_over_cannot_be_extended():
    term = Term(math.inf)
    assert term.valid()
    term.deadline = -math.inf
    assert not term.valid()
    term.deadline = math.inf
    assert not term.valid()


@pytest.mark.parametrize("name", ["", "Upper", "a/b/c", "/a", "a/", "../a", "a\n"])
def test_name_that_the_server_would_refuse_is_refused(name):
    with pytest.raises(ConfigError, match="NAME or NAMESPACE/NAME"):
        Lease(name)


@pytest.mark.parametrize(
    "timings", [{"duration": 10}, {"retry_period": 10}, {"retry_period": 0}, {"duration": None}]
)
def test_timings_that_would_allow_two_leaders_or_none_are_refused(timings):
    with pytest.raises(ConfigError, match="retry_period < renew_deadline < duration"):
        Lease("one", **timings)


def test_a_member_is_dead_once_its_lease_has_been_seen_to_stand_still_for_its_duration():
    members = Members(15, longest_gap=10)
    for now in (0, 10, 20, 30):
        left = members.expire_in({"still": HELD, "renewing": {**HELD, "renewTime": str(now)}}, now)
        assert left == {"still": 30 - now, "renewing": 30}


def test_the_first_replica_to_come_back_from_an_outage_takes_nobody_for_dead():
    members = Members(15, longest_gap=10)
    assert [members.expire_in({"rival": HELD}, now)["rival"] for now in (0, 60, 62)] == [30, 30, 28]
