import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.agent.text import nested_deeper_than, parse_json, plain, well_formed

any_text = st.text(st.sampled_from('a\\u"é😀\ud83d\ude00\udc00d8'))


@given(any_text)
def test_json_is_read_like_the_standard_library_with_lone_surrogates_replaced(text):
    encoded = json.dumps([text])

    assert parse_json(encoded.encode()) == [well_formed(json.loads(encoded)[0])]


def test_json_that_is_too_deep_for_the_decoder_is_a_decode_error():
    with pytest.raises(msgspec.DecodeError, match="nested"):
        parse_json(b"[" * 200_000)


@given(
    st.recursive(
        st.none() | st.floats() | st.integers() | any_text | st.binary() | st.dates() | st.builds(object),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(any_text | st.integers(), inner),
        max_leaves=8,
    )
)
def test_a_plain_copy_reads_back_the_same(value):
    copy = plain(value)

    assert msgspec.json.decode(msgspec.json.encode(copy)) == copy


def test_a_cycle_is_cut_off():
    cycle = []
    cycle += [cycle, cycle]

    assert "nested too deeply" in str(plain(cycle))


def test_depth_counts_containers():
    assert not nested_deeper_than({"a": [1]}, 2)
    assert nested_deeper_than({"a": [[]]}, 2)


def test_an_integer_that_python_cannot_write_is_replaced():
    assert plain([10**20, -(10**5000)]) == [10**20, "[an integer too large for JSON]"]
