import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.resources.search import Search
from natter.resources.templates import Template, find_templates
from tests.resources.support import open_shelf, put, skill


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (" a \t b\nc\u3000d ", ["a", "b", "c", "d"]),
        ("""a "b c" 'd "e"' f="g h" "" """, ["a", "b c", 'd "e"', "f=g h", ""]),
        ("what's good, and what isn't", ["what's", "good,", "and", "what", "isn't"]),
        ('a 12" pizza', ["a", '12"', "pizza"]),
        ('12" or 14"', ['12"', "or", '14"']),
        ('{"a":"b c"} f("x") "d e",', ['{"a":"b c"}', 'f("x")', "d e,"]),
        ("“blue cheese” C:\\wine", ["blue cheese", "C:\\wine"]),
    ],
)
def test_arguments_split_on_white_space_outside_quotes(text, arguments):
    body = "|".join(f"${number}" for number in range(1, len(arguments) + 1))
    assert Template("each", "", "", body).fill(text).split("|") == arguments


@pytest.mark.parametrize(
    ("body", "filled"),
    [
        ("$2, $1", "b c, a\n\nd e"),
        ("$@|$ARGUMENTS", 'a "b c" d e|a "b c" d e'),
        ("${@:2}", '"b c" d e'),
        ("${@:2:2}", '"b c" d\n\ne'),
        ("${@:0:1}", 'a\n\n"b c" d e'),
        ("[$5][$10][${@:9}][${@:1:0}]", '[][][][]\n\na "b c" d e'),
        ("$1 $0 $ $HOME ${@:x}", 'a $0 $ $HOME ${@:x}\n\n"b c" d e'),
        ("No place", 'No place\n\na "b c" d e'),
    ],
)
def test_placeholders_are_filled(body, filled):
    assert Template("t", "", "", body).fill('a "b c" d e') == filled


@given(st.lists(st.sampled_from(["$1", "$2", "$@", "$ARGUMENTS", "${@:1}", "\\1", "\\g<0>", "/t", "x"]), min_size=1))
def test_inserted_text_is_not_expanded_again(words):
    assert Template("t", "", "", "$1|$@").fill(" ".join(words)) == f"{words[0]}|{' '.join(words)}"


@pytest.mark.parametrize(
    "text", ["/unknown a", "/skill:t", "/", "", "/t/x", "/T", "say /t", "/blank", "/sub", "/notes"]
)
def test_anything_but_a_known_command_is_ordinary_text(tmp_path, text):
    put(tmp_path, {"t.md": "Filled", "blank.md": "$1 $2", "below/sub.md": "Filled", "notes.txt": "Filled"})
    shelf, _ = open_shelf(templates=[tmp_path])
    assert (shelf.expand("/t"), shelf.expand(text)) == ("Filled", text)


@pytest.mark.parametrize("command", ["/all", "/at", "/rest Ann", "/none", "/skill:none"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_pasted_text_keeps_its_lines_indentation_and_quotes(tmp_path, command, ending):
    put(tmp_path, {"all.md": "Check\n$ARGUMENTS", "at.md": "Check\n$@", "rest.md": "$1\n${@:2}", "none.md": skill()})
    pasted = "  Barbera \"Superiore\"\n\t6  bottles\n\n  'Gavi' “DOCG”".replace("\n", ending)
    assert open_shelf([tmp_path], [tmp_path])[0].expand(f"{command} {ending}{pasted}\n").endswith(f"\n{pasted}")


def test_a_name_as_macos_stores_it_answers_to_what_a_keyboard_types(tmp_path):
    shelf, _ = open_shelf([put(tmp_path, {"rose\u0301.md": skill(body="Chill it.")})], [tmp_path])
    assert shelf.expand("/ros\xe9") == "Chill it."
    assert "Chill it." in shelf.expand("/skill:ros\xe9")


def test_what_is_not_read_as_a_template_is_named(tmp_path):
    search = Search()
    assert not find_templates([put(tmp_path, {"shop/a.md": "x", "b.md.txt": "x", "images/c.png": ""})], search)
    assert [(one.path.name, one.problem) for one in search.diagnostics + search.left_out] == [
        ("shop", "skipped: subfolders are not searched; to load it, add it to resources.templates"),
        ("b.md.txt", "skipped: a template's file name must end in .md"),
    ]


def test_front_matter_is_optional_and_a_bad_template_is_named(tmp_path):
    pair = "\ufeff---\r\ndescription: Pairs wine\r\nargument-hint: [dish] [price]\r\n---\r\nFor $1\r\nnow\r\n"
    put(tmp_path, {"pair.md": pair, "bare.md": "Hello", "empty.md": "---\n---\n", "two words.md": "x"})
    search = Search()
    assert list(find_templates([tmp_path], search).values()) == [
        Template("bare", "", "", "Hello"),
        Template("pair", "Pairs wine", "[dish] [price]", "For $1\nnow"),
    ]
    assert [one.path.name for one in search.diagnostics] == ["empty.md", "two words.md"]
