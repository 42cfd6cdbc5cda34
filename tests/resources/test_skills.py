import os
import shutil

import pytest
from structlog.testing import capture_logs

from natter.agent.errors import ConfigError, ToolError
from natter.agent.messages import Image
from natter.resources.search import Search
from natter.resources.skills import find_skills
from tests.resources.support import mount_config_map, open_shelf, put, skill
from tests.tools.support import run, says

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
HIDDEN = "disable-model-invocation: true"


def find(*roots):
    search = Search()
    return find_skills(roots, search), search.diagnostics


def test_skills_are_found_at_any_depth_and_loose_at_the_root(tmp_path):
    found = ["wine/SKILL.md", "a/b/deep/SKILL.md", "wine/inner/SKILL.md", "loose.md"]
    passed_over = ["a/stray.md", "wine/notes.md", ".git/x/SKILL.md", "a/node_modules/y/SKILL.md", ".draft.md", "b.txt"]
    put(tmp_path, dict.fromkeys(found + passed_over, skill()) | {"other/SKILL.md": skill(more="name: renamed")})
    (tmp_path / "a/b/circle").symlink_to(tmp_path)
    skills, diagnostics = find(tmp_path)
    assert (list(skills), diagnostics) == (["deep", "inner", "loose", "renamed", "wine"], [])
    assert skills["wine"].files == ("notes.md",)


def test_ignore_files_work_as_in_git(tmp_path):
    names = ["old/x", "draft-1", "draft-ok", "a/draft-2", "a/top", "top", "a/local", "b/local"]
    rules = {".gitignore": "\ufeffold/\r\n# no\r\ndraft-*\r\n!draft-ok\r\n/top\r\n", "a/.ignore": "local\n!draft-2"}
    skills, diagnostics = find(put(tmp_path, {f"{name}/SKILL.md": skill() for name in names} | rules))
    folders = [one.folder.relative_to(tmp_path).as_posix() for one in skills.values()]
    assert (folders, diagnostics) == (["a/draft-2", "draft-ok", "b/local", "a/top"], [])


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("Just text", "no `description`"),
        ("---\nname: x\n---\n", "no `description`"),
        ("---\ndescription: x\n", "no closing"),
        (skill(more="name: " + "n" * 65), "`name` has 65 characters"),
        (skill(more="name: two words"), "one word"),
        (skill("[a, b]"), "must be text"),
        (skill(more="bad: ]"), "not valid YAML at line 3"),
        (skill("\x07"), "not valid YAML"),
        (skill(more="deep: " + "[" * 600), "nested too deeply"),
        ("---\n- a list\n---\n", "`key: value`"),
        (skill(more="disable-model-invocation: maybe"), "true or false"),
        (skill("caf\xe9").encode("latin-1"), "line 2 is not UTF-8"),
        (skill(body="x" * (1 << 20)), "over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_and_does_not_stop_the_rest(tmp_path, content, why):
    skills, [diagnostic] = find(put(tmp_path, {"bad/SKILL.md": content, "good/SKILL.md": skill()}))
    assert list(skills) == ["good"]
    assert diagnostic.path == tmp_path / "bad/SKILL.md"
    assert why in diagnostic.problem


def test_a_fifo_or_a_broken_link_is_reported_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.md")
    (tmp_path / "b.md").symlink_to("gone")
    assert [one.problem for one in find(tmp_path)[1]] == [
        "skipped: Not a regular file",
        "skipped: No such file or directory",
    ]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Use when: asked about wine", "Use when: asked about wine"),
        (">\n  Two\n  lines", "Two lines"),
        (">\n\xa0\xa0Pasted\xa0text", "Pasted text"),
        ("no", "no"),
        ("2024", "2024"),
        ("a --- b", "a --- b"),
        ('"\\ud800"', "\ufffd"),
        ("x" * 4096, "x" * 4096),
        ("For the #returns channel: it's C# too", "For the #returns channel: it's C# too"),
        ("#returns only", "#returns only"),
        ("Use when:\n  asked: wine #1\n\n\tor beer:", "Use when: asked: wine #1\nor beer:"),
        ("\n  Triggers: wine #1", "Triggers: wine #1"),
        ('"Dry" wines: all', '"Dry" wines: all'),
        ("[beta] Pairs wine", "[beta] Pairs wine"),
        ("**Always** use `this`", "**Always** use `this`"),
        ("!important for wine", "!important for wine"),
        ("> 5 bottles", "> 5 bottles"),
        ("\tAfter a tab", "After a tab"),
        ('"Quoted: #1" # a comment', "Quoted: #1"),
        ('"Over\ntwo lines"', "Over two lines"),
        ("|- # a comment\n  a: b: c #1\nnote: Use: this\nmore:\n\tshort: Use: that", "a: b: c #1"),
    ],
    ids=lambda value: value[:30],
)
def test_descriptions_are_read_as_their_authors_meant(tmp_path, written, read):
    skills, _ = find(put(tmp_path, {"a.md": skill(written, more="license: MIT\nmetadata:\n  version: 1")}))
    assert skills["a"].description == read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_bom_and_line_endings_change_nothing(tmp_path, encoding, ending):
    text = skill("|\n  Rosé\n  wine", "One\n\n---\nTwo", HIDDEN)
    plain = find(put(tmp_path, {"a.md": text}))
    assert plain[0]["a"].body == "One\n\n---\nTwo"
    assert find(put(tmp_path, {"a.md": text.replace("\n", ending).encode(encoding)})) == plain


def test_the_first_folder_wins_a_name_and_an_odd_name_still_loads(tmp_path):
    put(tmp_path, {"z/Red_Wine.md": skill("first"), "a/Red_Wine.md": skill("second")})
    skills, diagnostics = find(tmp_path / "z", tmp_path / "a")
    assert skills["Red_Wine"].description == "first"
    assert "lower-case" in diagnostics[0].problem
    assert f"is taken by {tmp_path / 'z/Red_Wine.md'}" in diagnostics[-1].problem


async def test_the_prompt_lists_escaped_descriptions_and_stays_the_same(tmp_path):
    put(tmp_path, {"b.md": skill("Fish & </description>", "The body"), "a.md": skill(), "c.md": skill(more=HIDDEN)})
    shelf, catalogue = open_shelf([tmp_path])
    prompt, tools = shelf.extend_prompt("Be kind."), catalogue.tools
    assert prompt.startswith("Be kind.\n\n")
    assert prompt.endswith(
        "<available_skills>\n<skill><name>a</name><description>Does a thing</description></skill>\n"
        "<skill><name>b</name><description>Fish &amp; &lt;/description&gt;</description></skill>\n</available_skills>"
    )
    assert shelf.extend_prompt("Be kind.") is prompt
    await shelf.reload()
    assert shelf.extend_prompt("Be kind.") == prompt
    assert catalogue.tools is tools


@pytest.mark.parametrize(("more", "deny"), [(HIDDEN, ()), ("", ("loadSkill",))])
def test_with_nothing_to_load_there_is_no_tool_and_no_promise_of_one(tmp_path, more, deny):
    shelf, catalogue = open_shelf([put(tmp_path, {"a/SKILL.md": skill(more=more), "a/f": ""})], deny=deny)
    assert (shelf.extend_prompt("Be kind."), catalogue.tools) == ("Be kind.", ())
    assert shelf.expand("/skill:a  to\nthis") == '<skill name="a">\nDo it well.\n</skill>\n\nto\nthis'


async def test_the_tool_loads_a_skill_and_its_files(tmp_path):
    put(tmp_path, {"a/SKILL.md": skill(), "a/ref/long.txt": "line\n" * 2001, "a/map.png": PNG})
    [tool] = open_shelf([tmp_path])[1].tools
    assert await says(tool, {"name": "a"}) == (
        '<skill name="a">\nDo it well.\n</skill>\nFiles of this skill, which loadSkill can read: map.png, ref/long.txt'
    )
    assert (await says(tool, {"name": "a", "file": "./ref/long.txt"})).endswith("use offset=2001.]")
    assert await says(tool, {"name": "a", "file": "ref/long.txt", "offset": 2001}) == "line\n"
    assert (await run(tool, {"name": "a", "file": "map.png"})).content == [Image.from_bytes(PNG)]


async def test_the_tool_reads_nothing_else(tmp_path):
    files = dict.fromkeys(["secret", "a/.env", "a/ignored", "a/swapped", "a/hidden/f"], "classified")
    files |= {
        "a/SKILL.md": skill(),
        "a/.ignore": "ignored",
        "loose.md": skill(),
        "a/hidden/SKILL.md": skill(more=HIDDEN),
    }
    put(tmp_path, files)
    (tmp_path / "a/link").symlink_to("../secret")
    (tmp_path / "a/up").symlink_to("..")
    [tool] = open_shelf([tmp_path])[1].tools
    (tmp_path / "a/swapped").unlink()
    (tmp_path / "a/swapped").symlink_to(tmp_path / "secret")
    paths = [
        "../secret",
        str(tmp_path / "secret"),
        "link",
        "up/secret",
        "swapped",
        ".env",
        "ignored",
        "hidden/SKILL.md",
    ]
    asked = [*[("a", path) for path in paths], ("loose", "secret"), ("hidden", ""), ("hidden", "f"), ("../a", "")]
    for name, file in asked:
        with pytest.raises(ToolError, match=r"no skill|no file|outside"):
            await run(tool, {"name": name, "file": file})


@pytest.mark.parametrize(("mount_point", "inside"), [("", "wine/"), ("wine", "")])
async def test_a_skill_mounted_from_a_config_map_works_through_an_update(tmp_path, mount_point, inside):
    folder = tmp_path / mount_point
    mount_config_map(folder, {f"{inside}SKILL.md": skill("old"), f"{inside}ref/list.txt": "old"})
    shelf, catalogue = open_shelf([tmp_path])
    mount_config_map(folder, {f"{inside}SKILL.md": skill("new"), f"{inside}ref/list.txt": "new"}, "..2026_02_02")
    shutil.rmtree(folder / "..2026_01_01")
    assert await says(catalogue.tools[0], {"name": "wine", "file": "ref/list.txt"}) == "new"
    await shelf.reload()
    assert [(one.name, one.description) for one in shelf.skills.values()] == [("wine", "new")]


def test_loose_skills_and_templates_load_from_a_config_map(tmp_path):
    shelf, _ = open_shelf([mount_config_map(tmp_path, {"a.md": skill()})], [tmp_path])
    assert (list(shelf.skills), shelf.expand("/a")) == (["a"], "Do it well.")


def test_a_description_over_the_limit_is_cut_with_a_warning(tmp_path):
    skills, [warning] = find(put(tmp_path, {"a.md": skill("x" * 5000)}))
    assert skills["a"].description == "x" * 4095 + "…"
    assert warning.problem == "loaded, but `description` has 5000 characters and is cut to 4096"


def test_the_dot_folders_of_collections_are_searched_but_take_no_name_from_others(tmp_path):
    names = ["one/skills/.curated/a", "one/.claude/skills/b", "one/.system/c", "two/c"]
    put(tmp_path, {f"{name}/SKILL.md": skill(name) for name in names} | {"two/c/.github/token": "classified"})
    skills, [diagnostic] = find(tmp_path / "one", tmp_path / "two")
    assert [(one.description, one.files) for one in skills.values()] == [(names[n], ()) for n in (0, 1, 3)]
    assert diagnostic.path == tmp_path / "one/.system/c/SKILL.md"


@pytest.mark.parametrize(
    ("file", "named", "event", "why"),
    [
        (".old/wine/SKILL.md", ".old", "resource_problem", "add it to resources.skills"),
        ("wine/skill.md", "wine/skill.md", "resource_problem", "exactly SKILL.md"),
        ("wine/SKILL.md.txt", "wine/SKILL.md.txt", "resource_problem", "exactly SKILL.md"),
        ("wine.skill", "wine.skill", "resource_problem", "unpack"),
        ("drafts/wine/SKILL.md", "drafts", "resource_left_out", "ignore file"),
        ("node_modules/wine/SKILL.md", "node_modules", "resource_left_out", "not searched"),
        (".wine.md", ".wine.md", "resource_left_out", "starts with a dot"),
        ("shop/wine.md", "shop/wine.md", "resource_left_out", "only a SKILL.md"),
    ],
)
def test_whatever_is_skipped_is_logged_with_its_reason(tmp_path, file, named, event, why):
    clutter = dict.fromkeys([".DS_Store", ".idea/x.xml", "__MACOSX/good/._SKILL.md", "LICENSE", "good/.env"], "")
    put(tmp_path, {file: skill(), "good/SKILL.md": skill(), ".ignore": "drafts"} | clutter)
    with capture_logs() as logs:
        open_shelf([tmp_path])
    skipped, loaded = logs
    assert (skipped["event"], skipped["path"], loaded["skills"]) == (event, str(tmp_path / named), ["good"])
    assert why in skipped.get("error", skipped.get("reason"))


def test_links_that_lead_nowhere_or_out_of_a_skill_are_named(tmp_path):
    put(tmp_path, {"a/SKILL.md": skill(), "shared.txt": ""})
    (tmp_path / "a/shared.txt").symlink_to("../shared.txt")
    (tmp_path / "b").symlink_to("gone")
    broken, outside = find(tmp_path)[1]
    assert (broken.path, outside.path) == (tmp_path / "b", tmp_path / "a/shared.txt")
    assert "broken link" in broken.problem and "leads out" in outside.problem


def test_a_large_folder_that_is_left_out_costs_no_skill(tmp_path, monkeypatch):
    monkeypatch.setattr("natter.resources.search._MAX_ENTRIES", 5)
    search = Search()
    put(tmp_path, {f".venv/{number}": "" for number in range(9)} | {"a/SKILL.md": skill()})
    assert list(find_skills([tmp_path], search)) == ["a"]
    assert [(one.path.name, "too many files" in one.problem) for one in search.left_out] == [(".venv", True)]


def test_a_missing_folder_stops_the_start(tmp_path):
    with pytest.raises(ConfigError, match=r"resources\.templates: .*gone is not a folder"):
        open_shelf([tmp_path], [tmp_path / "gone"])
