import msgspec
import pytest
from hypothesis import given, strategies

from natter.demo.cellar import catalogue
from natter.demo.model import choose_call, explain

OFFER = msgspec.json.encode([wine for wine in catalogue() if wine.id in (3, 5, 6)]).decode()


@pytest.mark.parametrize(
    ("wish", "arguments"),
    [
        ("A red under 30?", {"type": "red", "max_price": 30}),
        ("Any Italian reds below €20", {"type": "red", "country": "Italy", "max_price": 20}),
        ("Something for grilled fish", {"query": "grilled fish"}),
        ("Something crisp and salty", {"query": "crisp and salty"}),
        ("What can I serve with lamb?", {"query": "lamb"}),
        ("pinot noir, please", {"grape": "Pinot Noir"}),
        ("A full-bodied Burgundy", {"region": "Burgundy", "min_body": 4}),
        ("What do you have?", {}),
        ("I want to buy a white", {"type": "white"}),
    ],
)
def test_a_wish_becomes_a_search(wish, arguments):
    assert choose_call(wish, [OFFER]) == ("search_wines", arguments)


@pytest.mark.parametrize(
    ("wish", "wine_id", "bottles"),
    [
        ("Reserve two bottles of the first", 3, 2),
        ("I'll take 6 of the last", 6, 6),
        ("order the Malbec", 6, 1),
        ("buy the Three Lanterns 2019", 1, 1),
        ("reserve it", 3, 1),
    ],
)
def test_an_order_means_the_named_wine_or_one_of_the_latest_offer(wish, wine_id, bottles):
    results = ["denied", "[]", OFFER]
    assert choose_call(wish, results) == ("reserve", {"wine_id": wine_id, "bottles": bottles})


@pytest.mark.parametrize(
    "wish", ["Remind me in an hour to open the Malbec", "remind me to open the Malbec in 60 minutes"]
)
def test_a_reminder_is_set_for_the_time_that_was_asked(wish, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 0)
    assert choose_call(wish, []) == ("set_reminder", {"text": "open the Malbec", "at": "1970-01-01T01:00:00.000Z"})


def test_an_order_that_an_operator_corrected_is_confirmed():
    result = '{"id":1,"wine_id":6,"name":"Malbec","bottles":14,"total":203.0}'
    assert "set aside 14 x" in explain(f'{result}\n\nAn operator corrected the arguments to {{"bottles":14}}.')


def test_small_talk_calls_nothing():
    assert choose_call("Hello there", []) is None


@given(
    strategies.lists(strategies.sampled_from(["buy", "fifth", "last", "0", "under", "9" * 5000]) | strategies.text())
)
def test_any_text_gets_an_answer(words):
    text = " ".join(words)
    for results in ([], [OFFER], [text]):
        chosen = choose_call(text, results)
        assert chosen is None or chosen[0] in ("search_wines", "reserve", "loadSkill")
    assert explain(text)
