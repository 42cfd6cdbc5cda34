import asyncio
import os
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.agent.errors import ConfigError, ToolError
from natter.agent.messages import Image, text_of
from natter.tools.workspace.bash import Sandbox
from natter.tools.workspace.edit import replace_once
from natter.tools.workspace.folder import Folders, folder_name
from natter.tools.workspace.pages import line_start, show, tail
from natter.tools.workspace.settings import WorkspaceSettings

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def numbered(count):
    return "".join(f"line {number}\n" for number in range(1, count + 1))


async def test_a_written_file_reads_back_for_its_sender_alone(desk):
    assert await desk.says("write", path="a/b/é.txt", content="né\r\n") == "Wrote 5 bytes to a/b/é.txt"
    assert await desk.says("read", path="/workspace/a/./b/../b/é.txt") == "né\r\n"
    assert "No such file" in await desk.fails("read", sender="Ann", path="a/b/é.txt")
    assert list(desk.root.iterdir()) == [desk.home]


def test_folder_names_are_short_harmless_and_distinct_whatever_the_case():
    senders = ["ann", "Ann", "ann.", "ann ", ".", "..", "../ann", "-rf", "\0", "é" * 128, "e\u0301", "é", "a" * 256]
    names = [folder_name(sender) for sender in [*senders, "a" * 255, folder_name("ann")]]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9-]{1,99}", name) for name in names)


def test_a_folder_name_never_changes():
    assert folder_name("abc") == "abc-ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


async def test_read_gives_the_lines_asked_for_and_says_how_to_go_on(desk):
    (desk.home / "f").write_text(numbered(2500))
    assert (
        await desk.says("read", path="f") == numbered(2000) + "\n[Lines 1-2000 of 2500. For the rest, use offset=2001.]"
    )
    assert (await desk.says("read", path="f", offset=7, limit=2)).startswith("line 7\nline 8\n\n[Lines 7-8 of 2500.")
    assert await desk.says("read", path="f", offset=2500) == "line 2500\n"
    assert "the last line is 2500" in await desk.fails("read", path="f", offset=2501)
    assert "past the end of line 1" in await desk.fails("read", path="f", skip=7)
    assert "offset" in await desk.fails("read", path="f", offset=0)


@given(st.text("ab\né😀\u2028\r", min_size=1), st.integers(4, 20), st.integers(1, 4))
def test_following_the_notices_gives_the_whole_file(text, max_bytes, limit):
    read, offset, skip = "", 1, 0
    while True:
        page = text_of(show(text.encode(), max_bytes, offset, skip, limit).content)
        notice = re.search(r"(?:\n\n\[Line |\n\[Lines ).*offset=(\d+)(?:, skip=(\d+))?\.\]\Z", page)
        content = page[: notice.start()] if notice else page
        assert len(content.encode()) <= max_bytes
        read += content
        if not notice:
            break
        offset, skip = int(notice[1]), int(notice[2] or 0)
    assert read == text


@given(st.text("ab\né😀", min_size=1), st.integers(4, 20))
def test_the_tail_of_output_is_whole_characters_within_the_limit(text, max_bytes):
    end = tail(text.encode(), max_bytes)
    assert len(end) <= max_bytes
    assert end and text.endswith(end.decode())


def test_lines_are_found_far_into_a_large_file():
    lines = numbered(40_000).encode().splitlines(keepends=True)
    for count in (0, 1, 6664, 6665, 6666, 39_999, 40_000, 50_000):
        assert line_start(b"".join(lines), count) == sum(map(len, lines[:count]))


async def test_read_goes_by_content_and_not_by_name(desk):
    files = {
        "photo.txt": PNG,
        "text.png": b"\xef\xbb\xbfhi",
        "wide": "hi".encode("utf-16"),
        "blob": b"a\0",
        "none": b"",
    }
    for name, data in files.items():
        (desk.home / name).write_bytes(data)
    assert (await desk.call("read", path="photo.txt")).content == [Image.from_bytes(PNG)]
    assert await desk.says("read", path="text.png") == await desk.says("read", path="wide") == "hi"
    assert await desk.says("read", path="none") == "(empty file)"
    assert "neither text nor" in await desk.fails("read", path="blob")


@pytest.mark.parametrize("path", ["../../secret.txt", "a/../../../secret.txt", "file", "up/secret.txt", "near", "{}"])
async def test_no_tool_reaches_outside_the_workspace(desk, path):
    (desk.home / "a").mkdir()
    (desk.home / "file").symlink_to(desk.secret)
    (desk.home / "up").symlink_to("../..")
    (desk.home / "near").symlink_to("/workspace/../../secret.txt")
    path = path.format(desk.secret)
    assert "outside" in await desk.fails("read", path=path)
    assert "outside" in await desk.fails("write", path=path, content="x")
    assert "outside" in await desk.fails("edit", path=path, old_text="class", new_text="x")
    assert desk.secret.read_text() == "classified"


@pytest.mark.parametrize(("tool", "swapped"), [("read", "d"), ("read", "d/secret.txt"), ("write", "d")])
async def test_a_link_put_in_place_at_the_worst_moment_is_not_followed(desk, monkeypatch, tool, swapped):
    await desk.says("write", path="d/secret.txt", content="harmless")
    place, readlink = desk.home / swapped, os.readlink

    def look_then_swap(name, **options):
        try:
            return readlink(name, **options)
        finally:
            if name == place.name:
                place.rename(desk.home / "aside")
                place.symlink_to(desk.secret.parent if swapped == "d" else desk.secret)

    monkeypatch.setattr(os, "readlink", look_then_swap)
    error = await desk.fails(tool, path="d/secret.txt", **({"content": "x"} if tool == "write" else {}))
    assert re.search("Not a directory|Too many levels", error)
    assert desk.secret.read_text() == "classified"


async def test_links_that_stay_inside_are_followed_and_kept(desk):
    await desk.says("write", path="real/f", content="one")
    (desk.home / "short").symlink_to("real")
    (desk.home / "real/link").symlink_to("/workspace/short/f")
    await desk.says("edit", path="short/link", old_text="one", new_text="two")
    assert (desk.home / "real/f").read_text() == "two"
    assert (desk.home / "real/link").is_symlink()


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("pipe", "Not a regular file"),
        ("pipe/f", "Not a directory"),
        ("loop", "Too many levels"),
        (".", "Is a folder"),
        ("folder", "Is a folder"),
        ("a\0b", "NUL"),
        ("n" * 300, "too long"),
    ],
)
async def test_what_is_no_file_is_refused_with_the_reason(desk, path, why):
    os.mkfifo(desk.home / "pipe")
    (desk.home / "loop").symlink_to("loop")
    (desk.home / "folder").mkdir()
    for error in (await desk.fails("read", path=path), await desk.fails("write", path=path, content="x")):
        assert why in error
        assert str(desk.root) not in error


async def test_files_over_the_limit_are_neither_read_nor_made(make_desk):
    desk = make_desk(max_file_bytes=1024)
    (desk.home / "big").write_text("x" * 1025)
    await desk.says("write", path="full", content="y" + "x" * 1023)
    assert "limit of 1024" in await desk.fails("read", path="big")
    assert "limit of 1024" in await desk.fails("write", path="new", content="é" * 513)
    assert "limit of 1024" in await desk.fails("edit", path="full", old_text="y", new_text="yy")
    assert sorted(path.name for path in desk.home.iterdir()) == ["big", "full"]


async def test_a_write_replaces_the_file_at_once_and_keeps_its_mode(desk):
    script = desk.home / "run.sh"
    script.write_text("old")
    script.chmod(0o750)
    with script.open() as reader:
        await desk.says("write", path="run.sh", content="new")
        assert reader.read() == "old"
    assert (script.read_text(), script.stat().st_mode & 0o777) == ("new", 0o750)


async def test_edit_returns_a_diff_with_the_files_line_numbers(desk):
    (desk.home / "f").write_text(numbered(100))
    assert await desk.says("edit", path="f", old_text="line 50\n", new_text="fifty\nand a half\n") == (
        "--- f\n+++ f\n@@ -47,7 +47,8 @@\n line 47\n line 48\n line 49\n"
        "-line 50\n+fifty\n+and a half\n line 51\n line 52\n line 53\n"
    )


async def test_a_diff_too_long_to_show_says_so(desk):
    (desk.home / "f").write_text("one two")
    assert "read the file with offset=1" in await desk.says("edit", path="f", old_text="two", new_text=numbered(3000))
    assert "Read the file" in (await desk.says("edit", path="f", old_text="one", new_text="x" * 60_000))[-60:]


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\nb\r\nc\nd", "b", "x\ny", b"a\nx\r\ny\r\nc\nd"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"\xef\xbb\xbfa caf\xe9", "a ", r"\1 $& ", b"\xef\xbb\xbf\\1 $& caf\xe9"),
    ],
)
def test_edit_keeps_line_endings_and_every_other_byte(before, old, new, after):
    assert replace_once(before, old, new, "f")[0] == after


@pytest.mark.parametrize(
    ("old", "why"),
    [("b ", "not in the file"), ("b", r"more than once \(lines 2 and 3\)"), ("aa", "once"), ("x", "same")],
)
def test_edit_needs_one_exact_match(old, why):
    with pytest.raises(ToolError, match=why):
        replace_once(b"aaa\nb\nb\nx", old, "x", "f")


@pytest.mark.parametrize(
    ("before", "old", "new", "why"),
    [
        ("18\nщи: TODO".encode("cp1251"), "TODO", "нет", "Line 2 of the file is not UTF-8"),
        ("café".encode("cp1252"), "caf\ufffd", "tea", "only ASCII"),
        ("café".encode("cp1252"), "café", "tea", "only ASCII"),
        ("表示".encode("shift_jis"), "\\", "/", "inside a character"),
        ("wine".encode("utf-16"), "w", "v", "not UTF-8 text"),
        ("中文".encode("utf-16"), "-N", "x", "not UTF-8 text"),
    ],
)
async def test_an_edit_that_would_mix_or_break_encodings_is_refused(desk, before, old, new, why):
    (desk.home / "f").write_bytes(before)
    assert why in await desk.fails("edit", path="f", old_text=old, new_text=new)
    assert (desk.home / "f").read_bytes() == before


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-8"])
def test_an_ascii_edit_works_in_any_encoding_that_extends_ascii(encoding):
    assert replace_once("щи18\r\n".encode(encoding), "18", "19", "f")[0] == "щи19\r\n".encode(encoding)


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ("“A”\r\nIt\u2019s red\r\n", "It's red\n", "Soave\n", "“A”\r\nSoave\r\n"),
        ("1 “a”\u2013b\xa0c 2", '1 "a"-b c 2', '3 "a"-b c 4\'', "3 “a”\u2013b\xa0c 4'"),
        ("It's red", "It\u2019s red", "It\u2019s dry", "It's dry"),
        ("rose\u0301 18", "ros\xe9 18", "ros\xe9 19", "rose\u0301 19"),
        ("ros\xe9 18", "rose\u0301 18", "rose\u0301 19", "ros\xe9 19"),
    ],
)
def test_edit_matches_look_alikes_and_keeps_those_that_it_was_not_asked_to_change(before, old, new, after):
    edited, told = replace_once(before.encode(), old, new, "f")
    assert (edited.decode(), "look-alike" in told) == (after, True)


def test_an_exact_match_wins_over_a_look_alike():
    assert replace_once("it\u2019s it's".encode(), "it's", "x", "f")[0].decode() == "it\u2019s x"


@pytest.mark.parametrize(
    ("before", "old", "new", "why"),
    [
        ("a\u2013b\na\u2014b", "a-b", "x", r"more than once \(lines 1 and 2\)"),
        ("a\u2013b", "a-b", "a\u2013b", "already has"),
        ("x\n“red” wi\u200bne", '"red" wine', "x", "line 2.*U.200B ZERO WIDTH SPACE. where old_text has 'n'"),
        ("\u0421hianti", "Chianti", "x", "CYRILLIC CAPITAL LETTER ES"),
        ("if red:\n\tpour", "if red:\n  pour", "x", r"has '\\t' where old_text has ' '"),
        ("Barbera\u2019s", "Barbera's", "x" * 10_001, "U.2019"),
        ("Barbera", "Soave", "x", r"included\.$"),
    ],
    ids=lambda value: value[:20],
)
def test_a_near_miss_is_refused_and_the_difference_named(before, old, new, why):
    with pytest.raises(ToolError, match=why):
        replace_once(before.encode(), old, new, "f")


async def test_edits_at_the_same_time_all_land_even_by_different_paths(desk):
    (desk.home / "f").write_text(numbered(20))
    (desk.home / "link").symlink_to("f")
    paths = dict(enumerate(["f", "link"] * 10, 1))
    await asyncio.gather(
        *[desk.says("edit", path=p, old_text=f"line {n}\n", new_text="ok\n") for n, p in paths.items()]
    )
    assert (desk.home / "f").read_text() == "ok\n" * 20


async def test_erasing_waits_for_a_change_that_was_aborted(tmp_path):
    folders, begun, go_on, order = Folders(tmp_path, 1024), threading.Event(), threading.Event(), []

    def slow_write(folder):
        begun.set()
        go_on.wait(30)
        folder.write("late", b"x")
        order.append("written")

    writing = asyncio.create_task(folders.change("ann", slow_write))
    await asyncio.to_thread(begun.wait, 30)
    writing.cancel()
    erasing = asyncio.create_task(folders.erase("ann"))
    assert not (await asyncio.wait([erasing], timeout=0.05))[0]
    go_on.set()
    await erasing
    assert (order, list(tmp_path.iterdir())) == (["written"], [])


async def test_erasing_copes_with_locked_and_very_deep_folders_and_follows_no_link(desk):
    (desk.home / "out").symlink_to(desk.secret.parent)
    parent = os.open(desk.home, os.O_RDONLY)
    for _ in range(1100):
        os.mkdir("d", dir_fd=parent)
        child = os.open("d", os.O_RDONLY, dir_fd=parent)
        os.close(parent)
        parent = child
    os.close(parent)
    (desk.home / "d").chmod(0)
    await desk.workspace.erase("ann")
    await desk.workspace.erase("ann")
    assert list(desk.root.iterdir()) == []
    assert desk.secret.read_text() == "classified"


def test_only_read_and_write_are_repeated_after_a_crash(desk):
    flags = {tool.name: (tool.read_only, tool.repeatable) for tool in desk.workspace.tools}
    assert flags == {"read": (True, True), "write": (False, True), "edit": (False, False), "bash": (False, False)}


def test_a_root_that_cannot_serve_stops_the_start(desk):
    with pytest.raises(ConfigError, match=r"workspace\.root: cannot make"):
        Folders(desk.secret / "below", 1024)
    with pytest.raises(ConfigError, match=r"workspace\.root: .* every sender's commands can read"):
        Sandbox(WorkspaceSettings(), desk.root / "/usr/src/app/workspaces")
