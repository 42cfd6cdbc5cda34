import collections

from hypothesis import given
from hypothesis import strategies as st

from natter.cluster.ownership import assign

PARTITIONS = range(16)
NAMES = st.sampled_from("abcdefghijklmnopqrst")
MEMBERS = st.frozensets(NAMES, min_size=1)
OWNERS = st.dictionaries(st.sampled_from(PARTITIONS), NAMES)


@given(MEMBERS, OWNERS)
def test_every_partition_gets_a_member_and_shares_differ_by_at_most_one(members, owners):
    target = assign(PARTITIONS, members, owners)
    shares = collections.Counter(dict.fromkeys(members, 0) | collections.Counter(target.values()))
    assert sorted(target) == list(PARTITIONS)
    assert set(shares) == members
    assert max(shares.values()) - min(shares.values()) <= 1


@given(MEMBERS, OWNERS)
def test_replicas_agree_whatever_order_they_learn_the_facts_in(members, owners):
    backwards = assign(PARTITIONS, sorted(members, reverse=True), dict(reversed(owners.items())))
    assert assign(PARTITIONS, sorted(members), owners) == backwards


@given(MEMBERS, OWNERS)
def test_nothing_moves_once_the_shares_are_even(members, owners):
    target = assign(PARTITIONS, members, owners)
    assert assign(PARTITIONS, members, target) == target


@given(MEMBERS, NAMES)
def test_only_the_partitions_of_one_who_joins_or_leaves_move(members, one):
    few, more = members - {one} or {"z"}, (members - {one} or {"z"}) | {one}
    for before, after in ((few, more), (more, few)):
        old = assign(PARTITIONS, before, {})
        new = assign(PARTITIONS, after, old)
        assert all(one in (old[number], new[number]) for number in PARTITIONS if old[number] != new[number])


def test_without_members_nobody_owns_anything():
    assert assign(PARTITIONS, [], {0: "a"}) == {}
