import pytest

from natter.agent.messages import Text, UserMessage
from natter.agent.state import ApprovalDecided, ResultDelivered
from natter.session.entries import MessageEntry
from tests.faults.audit import count_forks, count_replies, one_for_each
from tests.faults.chaos import run_chaos
from tests.faults.waiters import EPISODES, count_settled, count_unasked


@pytest.mark.timeout(200)
async def test_nothing_is_lost_or_done_twice_through_a_kill(tmp_path):
    """`make chaos` has every kind of fault. This keeps its traffic and its audit working."""
    figures, broken = await run_chaos(tmp_path, servers=1, messages=48, faults=1, seed=1, kinds=["kill"], senders=12)
    assert {promise: count for promise, count in broken.items() if count} == {}
    assert figures["messages"] >= 48 and figures["side effects"] > 10
    assert figures["episodes in threads"].keys() == set(EPISODES)


def test_the_audit_sees_each_kind_of_wrong_reply():
    replies = [{"in_reply_to": ids, "status": "ok"} for ids in (["b"], ["a", "c"])]
    replies.append({"in_reply_to": ["c"], "status": "error"})
    assert count_replies(list("abcd"), replies) == {"lost": 1, "doubled": 1, "out of order": 1, "error replies": 1}


def test_the_audit_allows_a_refusal_for_each_copy_of_an_input_and_no_more():
    refusal, answer = {"in_reply_to": ["a"], "kind": "refusal"}, {"in_reply_to": ["a"], "kind": "answer"}
    assert one_for_each([refusal, answer], {"a": 2}) == [answer]
    assert one_for_each([refusal, answer], {"a": 1}) == [refusal, answer]
    assert one_for_each([refusal, refusal, refusal], {"a": 2}) == [refusal, refusal]
    assert one_for_each([answer, answer], {"a": 2}) == [answer, answer]


def test_the_audit_sees_two_writers_in_one_journal():
    def entry(entry_id, parent_id):
        return MessageEntry(entry_id, parent_id, "", UserMessage([Text("hi")]))

    assert count_forks([entry("a", None), entry("b", "a")]) == 0
    assert count_forks([entry("a", None), entry("b", "a"), entry("c", "a")]) == 1


def test_the_audit_sees_a_schedule_that_fires_twice_or_never():
    fired = {"in_reply_to": [], "status": "ok", "cause": {"id": "twice"}}
    replies = [{"in_reply_to": ["a", "b"], "status": "ok"}, fired, fired]
    counts = count_unasked(["a", "b"], {("a", "twice"), ("b", "never")}, replies)
    assert {kind for kind, count in counts.items() if count} == {"schedules lost", "woken twice"}


def test_the_audit_sees_a_call_that_is_settled_twice_or_by_the_second():
    items = [ApprovalDecided("a", True), ApprovalDecided("a", True), ResultDelivered("b", [Text("second")])]
    assert count_settled(items, {"a": True, "b": "first"}) == {"settled twice": 1, "first overruled": 1}
