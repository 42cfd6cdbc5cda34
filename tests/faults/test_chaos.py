import pytest

from natter.agent.messages import Text, UserMessage
from natter.session.entries import MessageEntry
from tests.faults.audit import count_forks, count_replies
from tests.faults.chaos import FAULTS, run_chaos


@pytest.mark.timeout(400)
async def test_nothing_is_lost_or_done_twice_through_one_fault_of_each_kind(tmp_path):
    figures, broken = await run_chaos(tmp_path, servers=1, messages=360, faults=len(FAULTS), seed=1)
    assert not any(broken.values()), broken
    assert figures["messages"] >= 360
    assert figures["side effects"] > 50


def test_the_audit_sees_each_kind_of_wrong_reply():
    replies = [{"in_reply_to": ids, "status": "ok"} for ids in (["b"], ["a", "c"])]
    replies.append({"in_reply_to": ["c"], "status": "error"})
    assert count_replies(list("abcd"), replies) == {"lost": 1, "doubled": 1, "out of order": 1, "error replies": 1}


def test_the_audit_sees_two_writers_in_one_journal():
    def entry(entry_id, parent_id):
        return MessageEntry(entry_id, parent_id, "", UserMessage([Text("hi")]))

    assert count_forks([entry("a", None), entry("b", "a")]) == 0
    assert count_forks([entry("a", None), entry("b", "a"), entry("c", "a")]) == 1
