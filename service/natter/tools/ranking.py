"""Ranks tools for a text: by BM25 with Tantivy, and with `tools.embed` by meaning too."""

import asyncio
import heapq
import re
import threading
from collections.abc import Container, Iterator
from typing import Any

import tantivy
from tantivy import Filter, Occur, Query

from natter.agent.tool import Match, Tool
from natter.tools.embeddings import Embeddings

_MAX_QUERY_CHARS = 2000
_MAX_TOOL_CHARS = 16_000
_MAX_PASSAGE_CHARS = 1000
_WEIGHT_OF_WORDS = 0.35  # of the best BM25 score, beside a cosine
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
_ANALYZING = threading.Lock()  # the analyzer has state


class Ranker:
    def __init__(self, embed: str | None) -> None:
        self._embeddings = Embeddings(embed) if embed else None
        self._index: _Index | None = None
        self._lock = asyncio.Lock()  # so that many first messages build one index

    async def rank(self, tools: tuple[Tool, ...], text: str, among: Container[str], limit: int) -> list[Match]:
        """The best of the tools named in `among`. Without embeddings, each has a word in common with the text."""
        text = text[:_MAX_QUERY_CHARS]
        if not (tools and (words := set(_words(text)))):
            return []
        async with self._lock:
            if not self._index or self._index.tools is not tools:
                self._index = await asyncio.to_thread(_Index, tools)
            index = self._index
        scores = await asyncio.to_thread(index.scores, words)
        if self._embeddings and (cosines := await self._embeddings.similarities(index.passages, text)):
            weight = _WEIGHT_OF_WORDS / max(scores.values(), default=1)
            scores = {number: cosine + weight * scores.get(number, 0) for number, cosine in enumerate(cosines)}
        allowed = (number for number in scores if tools[number].name in among)
        best = [tools[number] for number in heapq.nsmallest(limit, allowed, key=lambda one: (-scores[one], one))]
        return [Match(tool, not words.isdisjoint(_topic(tool))) for tool in best]

    def close(self) -> None:
        if self._embeddings:
            self._embeddings.close()


class _Index:
    def __init__(self, tools: tuple[Tool, ...]) -> None:
        builder = tantivy.SchemaBuilder().add_integer_field("number", stored=True)
        builder.add_text_field("words", tokenizer_name="whitespace", index_option="freq")
        self.tools, self.passages, self._schema = tools, list(map(_passage, tools)), builder.build()
        index = tantivy.Index(self._schema)
        writer = index.writer(_WRITER_BYTES, num_threads=1)
        for number, tool in enumerate(tools):
            writer.add_document(tantivy.Document(number=number, words=" ".join(_words(_text(tool)))))
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()
        everything = self._searcher.search(Query.all_query(), len(tools)).hits
        self._numbers = {(at.segment_ord, at.doc): self._searcher.doc(at)["number"][0] for _, at in everything}

    def scores(self, words: set[str]) -> dict[int, float]:
        """By the number of each tool that has one of the words. None of them is read as an operator."""
        clauses = [(Occur.Should, Query.term_query(self._schema, "words", word, "freq")) for word in sorted(words)]
        hits = self._searcher.search(Query.boolean_query(clauses), len(self.tools)).hits
        return {self._numbers[at.segment_ord, at.doc]: score for score, at in hits}


def _words(text: str) -> list[str]:
    with _ANALYZING:
        return _WORDS.analyze(_CAMEL_CASE.sub(" ", text))


def _topic(tool: Tool) -> list[str]:
    return _words(f"{tool.name} {tool.description}"[:_MAX_TOOL_CHARS])


def _text(tool: Tool) -> str:
    """The name counts twice. With a field for each part, one word that stands in all would outweigh several others."""
    parts = [tool.name, tool.name, tool.label, tool.server, tool.description, *_prose(tool.parameters)]
    return " ".join(parts)[:_MAX_TOOL_CHARS]


def _passage(tool: Tool) -> str:
    name = re.sub(r"[_-]+", " ", _CAMEL_CASE.sub(" ", tool.name))
    return " ".join([f"{name}:", tool.description, *_prose(tool.parameters)])[:_MAX_PASSAGE_CHARS]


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
