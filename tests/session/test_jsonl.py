"""The files of the JSONL store, and the checks on what is imported."""

import asyncio
import codecs
import json
import sys

import pytest

from natter import Agent, JsonlStore, MemoryStore, StorageError
from tests.session.support import FIXTURE, echo, say
from tests.session.talk import Talk

LINES = FIXTURE.read_bytes().splitlines()
CALLING = json.loads(LINES[5])["message"]


@pytest.fixture
def files(tmp_path):
    return JsonlStore(tmp_path)


def changed(entry_id, **fields):
    """The fixture with one entry changed or, without fields, left out."""
    items = [json.loads(line) for line in LINES]
    items = [item | fields if item["id"] == entry_id else item for item in items if fields or item["id"] != entry_id]
    return "".join(json.dumps(item) + "\n" for item in items).encode()


async def test_the_file_starts_with_its_header_and_only_the_export_is_without_notes(files, tmp_path):
    await say(files, "ann", "hello")

    stored = [json.loads(line) for line in (tmp_path / "ann.jsonl").read_bytes().splitlines()]
    exported = [json.loads(line) for line in (await files.export_jsonl("ann")).splitlines()]
    assert stored[0].keys() == {"type", "version", "id", "timestamp", "parent_session", "metadata"}
    assert [item["type"] for item in exported] == ["session", "message", "message"]
    assert {"joined", "replied"} <= {item["type"] for item in stored}
    assert [path.name for path in tmp_path.iterdir()] == ["ann.jsonl"]
    assert sys.platform == "win32" or (tmp_path / "ann.jsonl").stat().st_mode & 0o077 == 0


async def test_wherever_a_write_is_torn_only_that_line_is_lost(files, tmp_path):
    await say(files, "ann", "één", "twee")
    path = tmp_path / "ann.jsonl"
    data = path.read_bytes()
    ends = [index for index, byte in enumerate(data) if byte == ord("\n")]

    for length in sorted({*ends, *(end + 1 for end in ends), *(end - 1 for end in ends[1:]), data.index(b"\xa9")}):
        path.write_bytes(data[:length])
        whole = [json.loads(data[:end].rpartition(b"\n")[2]) for end in ends if end <= length]
        assert list((await files.open("ann")).entries) == [item["id"] for item in whole if "parent_id" in item]

        assert (await say(files, "ann", "drie")).endswith("drie")
        assert [json.loads(line) for line in path.read_bytes().splitlines()][: len(whole)] == whole


@pytest.mark.parametrize(
    "data",
    [codecs.BOM_UTF8 + b"\r\n".join(LINES) + b"\r\n", b"\n" + b"\n\n".join(LINES) + b"\n ", b"\n".join(LINES)],
    ids=["BOM and CRLF", "blank lines", "no last line feed"],
)
async def test_a_file_from_an_editor_reads_the_same_and_can_be_added_to(files, tmp_path, data):
    (tmp_path / "copy.jsonl").write_bytes(data)

    assert await files.list() == ["copy"]
    assert await files.export_jsonl("copy") == FIXTURE.read_bytes()
    assert await files.export_jsonl(await files.import_jsonl(data)) == FIXTURE.read_bytes()
    await say(files, "copy", "more")
    assert len((await files.open("copy")).entries) == len(LINES) + 1


async def test_an_export_that_powershell_saved_as_utf_16_is_imported(files):
    data = FIXTURE.read_text("utf-8").encode("utf-16")
    assert await files.export_jsonl(await files.import_jsonl(data)) == FIXTURE.read_bytes()


async def test_an_import_that_is_cut_off_inside_a_character_says_so(files):
    data = FIXTURE.read_bytes()
    with pytest.raises(StorageError, match="line 7 is cut off"):
        await files.import_jsonl(data[: data.index("€".encode()) + 1])


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (changed("ann@example.com", version=3, metadata="new"), r"newer natter \(format 3; this one reads 2\)"),
        (b"\n".join([*LINES[:4], LINES[4][:50], *LINES[5:]]), "line 5 is damaged"),
        (b"\n".join([*LINES[:4], LINES[4][:50], b""]), "line 5 is damaged"),
        (changed("u2", type="poem"), "line 9 was written by a newer natter .*'poem'"),
        (FIXTURE.read_bytes().replace("€".encode(), b"\x80"), "line 7 is not UTF-8"),
        (FIXTURE.read_bytes() * 2, "line 22 is a second header"),
        (b"\n".join(LINES[1:]), "line 1 is not a session header"),
        (b"my notes", "line 1 is not a session header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_file_that_cannot_be_read_says_why_and_stays_as_it_is(files, tmp_path, data, problem):
    (tmp_path / "ann.jsonl").write_bytes(data)

    with pytest.raises(StorageError, match=rf"ann\.jsonl: .*{problem}"):
        await Agent(echo, store=files, session_id="ann").prompt("hello")
    with pytest.raises(StorageError, match=problem):
        await files.import_jsonl(data, "other")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [data]
    await files.delete("ann")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b" \n", "the file is empty"),
        (changed("u2", id="u1"), "line 9: the ID 'u1' is used twice"),
        (changed("u2"), "line 9: `parent_id` 'u2' is missing"),
        (changed("u1", parent_id="a2"), "line 5: .* cycle"),
        (changed("u1", parent_id="u1"), "line 5: .* cycle"),
        (changed("left", parent_id="back"), "line 12: .* `leaf` entry"),
        (changed("a2", parent_id="a1"), "line 8: the call 'c1' has no result"),
        (changed("r1", parent_id="u1"), "line 7: the result for 'c1' follows no such call"),
        (changed("a3", message=CALLING), "line 10: two calls on one branch have the ID 'c1'"),
        (changed("a1", message=CALLING | {"content": CALLING["content"] * 2}), "line 6: two calls on one branch"),
        (changed("short", parent_id="a1", first_kept_id=None), "line 18: the call 'c1' has no result"),
        (changed("short", first_kept_id="r1"), "line 18: .* other than a tool's result"),
        (changed("short", first_kept_id="u2"), "line 18: .* on another branch"),
        (changed("back", target_id="nothing"), "line 11: `target_id` 'nothing' is missing"),
        (changed("refused", data=7), "line 16: the data of natter.withheld is damaged"),
        (changed("refused", data={"entry_ids": ["a1"], "images": False}), "line 16: an assistant message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_broken_tree_is_not_imported(data, problem):
    store = MemoryStore()
    with pytest.raises(StorageError, match=problem):
        await store.import_jsonl(data)
    assert await store.list() == []


async def test_two_branches_may_hold_the_same_call(files):
    await files.import_jsonl(changed("a3", parent_id="u1", message=CALLING), "ann")

    entries = (await files.open("ann")).entries
    assert entries["a3"].message == entries["a1"].message


async def test_a_file_may_branch_without_a_leaf_entry(files):
    await files.import_jsonl(b"\n".join([*LINES[:10], LINES[11]]), "ann")

    async with Agent(echo, store=files, session_id="ann") as agent:
        assert agent.state.entry_ids == ("u1", "a1", "r1", "a2", "left")


async def test_other_files_in_the_folder_are_not_sessions(files, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"rows": 3}\n')
    (tmp_path / "Saved Export.jsonl").write_bytes(FIXTURE.read_bytes())
    (tmp_path / "folder.jsonl").mkdir()
    (tmp_path / "empty.jsonl").touch()

    assert await files.list() == []
    assert await say(files, "empty", "hello") == "hello"
    assert await files.list() == ["empty"]


async def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"file.ann\.jsonl: "):
        await JsonlStore(tmp_path / "file").create("ann")


WRITER = """
import asyncio, sys
from natter import JsonlStore, Text, UserMessage
from natter.agent.errors import Fenced
from natter.session.session import Session

async def main(written=0):
    print(flush=True)
    input()
    while written < 25:
        session = await Session.load("ann", JsonlStore(sys.argv[1]).journal("ann"))
        session.add_message(UserMessage([Text("x" * 9000)]))
        try:
            await session.commit()
            written += 1
        except Fenced:
            pass

asyncio.run(main())
"""


async def test_two_processes_on_one_file_lose_nothing_and_keep_one_line_of_descent(files, tmp_path):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    writers = [await asyncio.create_subprocess_exec(sys.executable, "-c", WRITER, tmp_path, **pipes) for _ in "ab"]
    for writer in writers:
        await writer.stdout.readline()
    await asyncio.gather(*(writer.communicate(b"\n") for writer in writers))

    tree = await files.open("ann")
    assert len(tree.entries) == len(tree.path(tree.leaf_id)) == 50


@pytest.mark.parametrize("content", [[], [{"type": "text", "text": ""}]])
async def test_empty_messages_in_an_import_do_not_poison_the_history(content):
    items = [json.loads(line) for line in LINES[:8]]
    for item in (items[4], items[6], items[7]):
        item["message"]["content"] = content
    async with Talk() as talk:
        await talk.store.import_jsonl("\n".join(map(json.dumps, items)).encode(), "default")
        assert (await (await talk.agent()).prompt("hello")).text == "ok"
