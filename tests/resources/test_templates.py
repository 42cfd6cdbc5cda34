import pytest
from hypothesis import given
from hypothesis import strategies as st

from natter.resources.search import Search
from natter.resources.templates import Template, find_templates, split_arguments
from tests.resources.support import open_shelf, put


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (" a \t b\nc\u3000d ", ["a", "b", "c", "d"]),
        ("""a "b c" 'd "e"' f="g h" "" """, ["a", "b c", 'd "e"', "f=g h", ""]),
        ("what's good, and what isn't", ["what's", "good,", "and", "what", "isn't"]),
        ('a 12" pizza', ["a", '12"', "pizza"]),
        ("“blue cheese” C:\\wine", ["blue cheese", "C:\\wine"]),
    ],
)
def test_arguments_split_on_white_space_outside_quotes(text, arguments):
    assert split_arguments(text) == arguments


@pytest.mark.parametrize(
    ("body", "filled"),
    [
        ("$2, $1", "b c, a"),
        ("$@|$ARGUMENTS", "a b c d e|a b c d e"),
        ("${@:2}", "b c d e"),
        ("${@:2:2}", "b c d"),
        ("${@:0:1}", "a"),
        ("[$5][$10][${@:9}][${@:1:0}]", "[][][][]"),
        ("$1 $0 $ $HOME ${@:x}", "a $0 $ $HOME ${@:x}"),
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


def test_front_matter_is_optional_and_a_bad_template_is_named(tmp_path):
    pair = "\ufeff---\r\ndescription: Pairs wine\r\nargument-hint: [dish] [price]\r\n---\r\nFor $1\r\nnow\r\n"
    put(tmp_path, {"pair.md": pair, "bare.md": "Hello", "empty.md": "---\n---\n", "two words.md": "x"})
    search = Search()
    assert list(find_templates([tmp_path], search).values()) == [
        Template("bare", "", "", "Hello"),
        Template("pair", "Pairs wine", "[dish] [price]", "For $1\nnow"),
    ]
    assert [one.path.name for one in search.diagnostics] == ["empty.md", "two words.md"]
