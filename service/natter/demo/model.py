"""The demo's scripted model: a wine clerk made of keyword rules, behind an OpenAI-compatible endpoint."""

import functools
import re
import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from natter.agent.text import timestamp
from natter.demo.cellar import Reservation, Wine, catalogue
from natter.testing.model import Answer, ScriptedModel, call, say
from natter.tools.catalogue import LOAD_SKILL

_PACE_S = 0.015  # a word at a time, slowly enough to see it stream

T = TypeVar("T")

_WINES = catalogue()
_TYPES = {"red": "red", "white": "white", "rose": "rose", "rosé": "rose", "sweet": "sweet"} | dict.fromkeys(
    ["sparkling", "bubbles", "champagne", "cava"], "sparkling"
)
_COUNTRIES = {wine.country.lower(): wine.country for wine in _WINES} | {
    "italian": "Italy",
    "french": "France",
    "spanish": "Spain",
    "german": "Germany",
    "greek": "Greece",
    "hungarian": "Hungary",
    "argentinian": "Argentina",
    "australian": "Australia",
}
_GRAPES = {wine.grape.lower(): wine.grape for wine in _WINES}
_REGIONS = {wine.region.lower(): wine.region for wine in _WINES if wine.region and wine.region.lower() not in _TYPES}
_STYLES = {
    "off-dry": {"min_sweetness": 2, "max_sweetness": 3},
    "dry": {"max_sweetness": 2},
    "tannic": {"min_tannin": 4},
    "high acidity": {"min_acidity": 4},
    "full-bodied": {"min_body": 4},
    "light-bodied": {"max_body": 2},
}
_FOODS = {name: name for wine in _WINES for food in wine.goes_with.split(", ") for name in (food, food.split()[-1])}
_PLACES = {"first": 0, "cheapest": 0, "second": 1, "third": 2, "fourth": 3, "fifth": 4, "last": -1}
_NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "ten": 10, "twelve": 12, "dozen": 12}
_PRICE = re.compile(r"\b(?:under|below|less than|up to|at most|max)\D{0,3}(\d{1,6})")
_COUNT = re.compile(r"\b(\d{1,3})\b")
_ORDER = re.compile(r"\b(reserve|buy|order|take|aside)\b")
_BROWSE = re.compile(r"\b(wines?|recommend|suggest|have|stock|cheap|anything|something)\b")
_DESCRIBED = re.compile(r"\bsomething ((?:for|with|to) .*|\w+ and \w+)")
_REMIND = re.compile(r"\bremind me\b", re.IGNORECASE)
_DELAY = re.compile(r"\s*\bin (\d{1,3}|an?) (second|minute|hour|day)s?\b", re.IGNORECASE | re.ASCII)
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_NOT_FROM_THE_USER = re.compile(r"\[Not from the user: (?:(a reminder)[^\]]*\]|.*?\]\n)\s*(.*)", re.DOTALL)
_TASTE = re.compile(r"\Ai (?:love|prefer) [\w ]{1,100}(?=\.?\Z)", re.IGNORECASE)
_REMEMBERED = re.compile(r'\A\[Not from the user: facts .*"text":"I \w+ ([\w ]+)"', re.DOTALL | re.IGNORECASE)
_COMPLAINT = re.compile(r"\b(complain\w*|corked|broken|refund|spoil[te]d?)\b", re.IGNORECASE)
_HANDED_OVER = "The conversation is now with the agent"
_SERVING = re.compile(r"\b(serve|serving|temperature|chill|decant|glasses)\b")
_SERVING_ADVICE = re.compile(r"\A<skill .*^## Serving$(.*?)^(?:##|</skill>)", re.DOTALL | re.MULTILINE)
_RESULT: msgspec.json.Decoder[list[Wine] | Reservation] = msgspec.json.Decoder(list[Wine] | Reservation)

HELP = (
    "I am a **scripted** stand-in for a model and know only keywords. Ask for wine by colour, country, grape, food "
    "or price (*an Italian red under 30*), then reserve some (*reserve two bottles of the first*) or ask *how do I "
    "serve it?* I can also remind you (*remind me in 10 seconds to chill it*)."
)
APOLOGY = "I look after complaints here, and I am sorry. Please keep the bottle and your reservation number."

Call = tuple[str, dict[str, object]]


class _TextPart(Struct):
    text: str = ""


class _ChatMessage(Struct):
    role: str
    content: str | list[_TextPart] | None = None

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else " ".join(part.text for part in self.content or [])


def scripted_model(host: str = "127.0.0.1", port: int = 0, pace_s: float | None = None) -> ScriptedModel:
    """`pace_s` is the pause between the words of a text. Tool calls come at once."""
    return ScriptedModel(functools.partial(_answer, pace_s or _PACE_S), host=host, port=port, keep=0)


def _answer(pace_s: float, request: dict[str, Any]) -> Answer:
    *earlier, last = msgspec.convert(request["messages"], list[_ChatMessage])
    while last.role == "tool" and last.text.startswith(_HANDED_OVER):  # the new agent answers the same message
        *earlier, last, _ = earlier
    offered = [one["function"]["name"] for one in request.get("tools") or ()]
    is_complaint = last.role == "user" and _COMPLAINT.search(last.text)
    if "transfer_to_default" in offered:
        return say(APOLOGY, pace_s=pace_s) if is_complaint else call("transfer_to_default")
    if "transfer_to_complaints" in offered and is_complaint:
        return call("transfer_to_complaints")
    if last.role == "tool":
        return say(explain(last.text), pace_s=pace_s)
    if news := _NOT_FROM_THE_USER.match(last.text):  # a reminder is due, or the shop has decided on an order
        return say(f"A reminder: {news[2]}" if news[1] else explain(news[2]), pace_s=pace_s)
    results = (message.text for message in reversed(earlier) if message.role == "tool")
    taste = next((found[1] for message in earlier if (found := _REMEMBERED.match(message.text))), "")
    if request.get("tools") and (chosen := choose_call(last.text, results, taste)):
        return call(*chosen)
    return say(HELP, pace_s=pace_s)


def choose_call(wish: str, earlier_results: Iterable[str], taste: str = "") -> Call | None:
    """The tool and its arguments, if the wish has a keyword. `earlier_results` come newest first."""
    if _REMIND.search(wish) and (delay := _DELAY.search(wish)):
        seconds = (int(delay[1]) if delay[1].isdecimal() else 1) * _SECONDS[delay[2].casefold()]
        text = _REMIND.split(_DELAY.sub("", wish), 1)[-1].strip().removeprefix("to ")
        return "set_reminder", {"text": text, "at": timestamp(time.time() + seconds)}
    if told := _TASTE.match(wish):
        return "remember", {"text": told[0]}
    wish = wish.lower()
    if _ORDER.search(wish) and (wine := _wine_meant(wish, earlier_results)):
        return "reserve", {"wine_id": wine.id, "bottles": _bottles(wish.replace(_short_name(wine), ""))}
    if _SERVING.search(wish) and not _first_named(wish, _FOODS):
        return LOAD_SKILL, {"name": "wine-at-table"}
    price, described = _PRICE.search(wish), _DESCRIBED.search(wish)
    filters = {
        "type": _first_named(wish, _TYPES),
        "country": _first_named(wish, _COUNTRIES),
        "grape": _first_named(wish, _GRAPES),
        "query": _first_named(wish, _FOODS) or (described[1][:200] if described else None),
        "max_price": int(price[1]) if price else None,
        "region": _first_named(wish, _REGIONS),
        **(_first_named(wish, _STYLES) or {}),
    }
    wanted: dict[str, object] = {key: value for key, value in filters.items() if value is not None}
    if not (wanted or _BROWSE.search(wish) or _ORDER.search(wish)):
        return None
    return ("search_wines", wanted) if wanted or not taste else choose_call(f"something with {taste}", ())


def explain(result: str) -> str:
    if advice := _SERVING_ADVICE.search(result):
        return f"This is how we serve wine:\n\n{advice[1].strip()}"
    if result.startswith('{"schedule_id"'):
        return "I will remind you."
    if result.startswith("Saved with the id"):
        return "I will remember that."
    match _read(result.partition("\nAn operator corrected")[0]):
        case Reservation(id=number, name=name, bottles=bottles, total=total):
            return f"I have set aside {bottles} x **{name}**, €{total:.2f} in all. Your reservation is number {number}."
        case []:
            return "Nothing in stock fits all of that. Try a higher price, or fewer wishes."
        case [*wines]:
            return "\n".join(["From our made-up cellar:\n", *[_offer(n, wine) for n, wine in enumerate(wines, 1)]])
    return f"That did not go through. {result}"


def _offer(number: int, wine: Wine) -> str:
    return f"{number}. **{wine.name}** {wine.vintage}, {wine.country}, €{wine.price:.2f}: for {wine.goes_with}"


def _read(result: str) -> list[Wine] | Reservation | None:
    try:
        return _RESULT.decode(result)
    except msgspec.DecodeError:
        return None


def _wine_meant(wish: str, earlier_results: Iterable[str]) -> Wine | None:
    """The one that is named, or else one of the latest offer."""
    offer: Sequence[Wine] = next((r for r in map(_read, earlier_results) if r and isinstance(r, list)), [])
    by_name = {_short_name(wine): wine for wine in _WINES}
    by_grape = {wine.grape.lower(): wine for wine in [*_WINES, *offer]}
    if named := _first_named(wish, by_name) or _first_named(wish, by_grape):
        return named
    place = _first_named(wish, _PLACES)
    if place is None and any(_first_named(wish, words) for words in (_TYPES, _COUNTRIES, _FOODS)):
        return None  # a new wish, to be searched for first
    return offer[place or 0] if (place or 0) < len(offer) and offer else None


def _short_name(wine: Wine) -> str:
    return " ".join(wine.name.lower().split()[:2])


def _bottles(wish: str) -> int:
    count = _COUNT.search(wish)
    return int(count[1]) if count else _first_named(wish, _NUMBERS) or 1


def _first_named(wish: str, meanings: dict[str, T]) -> T | None:
    found = re.search(rf"\b({'|'.join(map(re.escape, meanings))})s?\b", wish)
    return meanings[found[1]] if found else None
