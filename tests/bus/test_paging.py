import random

import pytest

from natter.bus import paging
from natter.bus.jetstream import StreamInfo
from natter.bus.paging import FlagPages
from natter.bus.settings import NatsSettings
from natter.bus.streams import index_stream


@pytest.mark.parametrize(
    "limits",
    [{}, {"_SMALL_INDEX": 0}, {"_SMALL_INDEX": 0, "_FEW": 5}, {"_SMALL_INDEX": 0, "_FEW_BYTES": 5}],
    ids=["scanned", "looked up", "too many to look up", "too large to look up"],
)
async def test_each_way_to_read_a_list_gives_the_order_of_writing(rig, monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(paging, name, value)
    names, choose, written = rig.names, random.Random(1), {}
    await rig.js.call(f"STREAM.CREATE.{names.index_stream}", index_stream(names, NatsSettings()), StreamInfo)
    pages = FlagPages(rig.js, names, "error")
    assert ([one async for one in pages.oldest(0)], await pages.newest(None, 5)) == ([], [])
    for number in range(150):
        kind = choose.choice(["error", "errors", "feedback"]) if number else "error"
        subject = names.flag(kind, f"s{choose.randrange(60) if number else 'first'}.t")
        sequence = await rig.js.publish(subject, b"{}")
        written |= {subject: sequence} if kind == "error" else {}
    expected = sorted(written.values())

    for place in 0, 1, 20, len(expected):
        assert [one.seq async for one in pages.oldest([0, *expected][place])] == expected[place:]
        assert [one.seq for one in await pages.newest([*expected, None][place], 7)] == expected[:place][::-1][:7]
