import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.agent.errors import ModelUnavailable
from natter.llm.reader import EventParser
from tests.llm.wire import split

LINES = st.text(st.characters(exclude_characters="\r\n", exclude_categories=["Cs"]), max_size=8).map(str.encode)


def events_of(*packets, limit=10_000):
    parser = EventParser(limit)
    return [event for packet in packets for event in parser.feed(packet)] + parser.end()


@given(st.lists(st.lists(LINES, min_size=1, max_size=3)), st.sampled_from([b"\n", b"\r", b"\r\n"]), st.integers(1, 30))
def test_events_survive_any_line_ending_and_packet_size(events, ending, size):
    lines = [line for event in events for line in (b": comment", b"id: 1", *(b"data: " + x for x in event), b"")]
    assert events_of(*split(ending.join(lines), size)) == [b"\n".join(event) for event in events]


@given(
    st.lists(st.sampled_from([b"data:", b" ", b"\r", b"\n", b"x", b":", b"event:error", b"\xff"])), st.integers(1, 9)
)
def test_packet_boundaries_never_change_what_is_read(pieces, size):
    data = b"".join(pieces)
    assert events_of(*split(data, size)) == events_of(data)


@given(st.lists(st.lists(st.sampled_from([b"data: ", b"x", b"\n", b"\n\n", b"\r", b"event:error\n"])).map(b"".join)))
def test_packets_that_look_like_whole_events_are_read_like_single_bytes(middles):
    packets = [b"data: " + middle + b"\n\n" if index % 2 else middle for index, middle in enumerate(middles)]
    assert events_of(*packets) == events_of(*split(b"".join(packets), 1))


def test_lines_end_at_cr_and_lf_only():
    text = "a\u2028b\u2029c\x85d\x0be\x0cf\x1cg".encode()
    assert events_of(b"data:" + text + b"\n\n") == [text]


@pytest.mark.parametrize("endless", [b"data: " + b"x" * 200, b"data: x\n" * 100, b":" * 200])
def test_an_endless_line_or_event_is_refused(endless):
    with pytest.raises(ModelUnavailable, match="more than 100 bytes"):
        events_of(*split(endless, 10), limit=100)
