"""Ranks tools for a text by BM25 over their names, descriptions and parameters, with Tantivy."""

import asyncio
import functools
import re
import threading
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import tantivy
from tantivy import Filter, Occur, Query

from natter.agent.tool import Tool

_MAX_QUERY_CHARS = 2000
_MAX_TOOL_CHARS = 16_000
_WRITER_BYTES = 15_000_000  # Tantivy's least
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"  # each character counts as a word
_SMALL_TALK = """
    about also am any can could did do does from had has have hello help hey hi how i d ll m s t ve just know let like
    me my need ok okay our please should so some tell thank thanks us want we were what when where which who would yes
    you your
"""
_WORDS = (
    tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.regex(rf"[{_UNSPACED}]|[\p{{L}}\p{{M}}--[{_UNSPACED}]]+|\p{{N}}+"))
    .filter(Filter.lowercase())
    .filter(Filter.ascii_fold())
    .filter(Filter.stopword("english"))
    .filter(Filter.custom_stopword(_SMALL_TALK.split()))
    .filter(Filter.stemmer("english"))
    .build()
)
_ONE_AT_A_TIME = threading.Lock()  # so that many first messages build one index


class Match(NamedTuple):
    tool: Tool
    is_on_topic: bool
    """A word of the text is in its name or description, and not only among its parameters."""


async def rank(tools: tuple[Tool, ...], text: str, among: Container[str], limit: int) -> list[Match]:
    """The best of the tools named in `among`. Each has a word in common with the text."""

    def search() -> list[Match]:
        with _ONE_AT_A_TIME:
            return _index(tools).search(text, among, limit)

    return await asyncio.to_thread(search)


class _Index:
    def __init__(self, tools: tuple[Tool, ...]) -> None:
        builder = tantivy.SchemaBuilder().add_integer_field("number", stored=True)
        builder.add_text_field("words", tokenizer_name="whitespace", index_option="freq")
        self._tools, self._schema = tools, builder.build()
        index = tantivy.Index(self._schema)
        writer = index.writer(_WRITER_BYTES, num_threads=1)
        for number, tool in enumerate(tools):
            writer.add_document(tantivy.Document(number=number, words=" ".join(_words(_text(tool)))))
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()

    def search(self, text: str, among: Container[str], limit: int) -> list[Match]:
        """The query is built from words, so nothing in the text is an operator."""
        words = dict.fromkeys(_words(text[:_MAX_QUERY_CHARS]))
        clauses = [(Occur.Should, Query.term_query(self._schema, "words", word, "freq")) for word in words]
        matches: list[Match] = []
        for _, address in self._searcher.search(Query.boolean_query(clauses), len(self._tools) + 1).hits:
            tool = self._tools[self._searcher.doc(address)["number"][0]]
            if tool.name in among:
                topic = _words(f"{tool.name} {tool.description}"[:_MAX_TOOL_CHARS])
                matches.append(Match(tool, not words.keys().isdisjoint(topic)))
            if len(matches) == limit:
                break
        return matches


_index = functools.lru_cache(maxsize=4)(_Index)


def _words(text: str) -> list[str]:
    return _WORDS.analyze(_CAMEL_CASE.sub(" ", text))


def _text(tool: Tool) -> str:
    """The name counts twice. With a field for each part, one word that stands in all would outweigh several others."""
    parts = [tool.name, tool.name, tool.label, tool.server, tool.description, *_prose(tool.parameters)]
    return " ".join(parts)[:_MAX_TOOL_CHARS]


def _prose(schema: Any) -> Iterator[str]:
    """The names, descriptions and choices in a schema, without its keywords."""
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key in ("properties", "$defs") and isinstance(value, dict):
            for name, inner in value.items():
                yield name
                yield from _prose(inner)
        elif key in ("description", "enum"):
            yield str(value)
        else:
            for inner in value if isinstance(value, list) else [value]:
                yield from _prose(inner)
