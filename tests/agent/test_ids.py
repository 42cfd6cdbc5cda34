import re
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.agent.text import new_id, timestamp

FORKING = """
import os
from natter.agent.text import new_id
new_id()
if os.fork():
    os.wait()
print(new_id())
"""


def test_ids_are_24_hex_digits_and_never_repeat():
    ids = {new_id() for _ in range(1000)}
    assert len(ids) == 1000
    assert all(re.fullmatch("[0-9a-f]{24}", each) for each in ids)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_process_does_not_repeat_its_parents_ids():
    child, parent = subprocess.check_output([sys.executable, "-c", FORKING]).split()
    assert child != parent


@given(st.integers(0, 2**32), st.integers(0, 999))
def test_a_timestamp_is_rfc_3339_in_utc_with_milliseconds(seconds, milliseconds):
    moment = datetime.fromtimestamp(seconds, UTC).replace(microsecond=milliseconds * 1000)
    expected = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    assert timestamp(seconds + (milliseconds + 0.5) / 1000) == expected
