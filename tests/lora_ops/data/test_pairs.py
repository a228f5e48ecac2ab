"""Preference pairs in the forms that people have them."""

import json

import pytest

from tests.workspace import chat

ASKED = chat("Hi", "Hello", "Q")["messages"]
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Q\n\nAssistant:"
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[each["role"]], "value": each["content"]} for each in ASKED]
FORMS = {
    "messages and text": {"prompt": ASKED, "chosen": "good", "rejected": "bad"},
    "messages": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "whole chats": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "whole chats beside a prompt": {
        "prompt": "Q",
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
        "messages": [*ASKED, GOOD],
    },
    "alpaca": {
        "instruction": "Q",
        "input": "",
        "history": [["Hi", "Hello"]],
        "output": "x",
        "chosen": "good",
        "rejected": "bad",
    },
    "sharegpt": {
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "transcripts": {"chosen": f"{TRANSCRIPT} good", "rejected": f"{TRANSCRIPT} bad"},
    "a transcript as the prompt": {"prompt": TRANSCRIPT, "chosen": "good", "rejected": "bad"},
}


@pytest.mark.parametrize("form", FORMS)
def test_only_the_two_replies_are_scored(marked, form):
    expected = [f"|user:Hi|assistant:Hello|user:Q|assistant:[{reply}]" for reply in ("good", "bad")]
    assert marked(json.dumps(FORMS[form])) == expected
    assert marked(json.dumps(FORMS[form]), objective="sft") == expected[:1]


def test_equal_pairs_are_counted_and_skipped(inspect):
    replies = [("yes", "no"), ("same", "same"), ("a" * 30 + "x", "a" * 30 + "y"), ("yes", "")]
    result = inspect(
        json.dumps([{"prompt": "Q", "chosen": a, "rejected": b} for a, b in replies]), max_length=40
    ).result
    assert [each["reply"] for each in result["samples"]] == ["chosen", "rejected"]
    assert [note["reason"] for note in result["row_notes"]] == [
        "its two replies are equal",
        "its two replies are equal within --max-length 40",
        "it has no reply, or an empty one",
    ]


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"chosen": "good", "rejected": "bad"}], {}, "no column holds its prompt"),
        ([{"chosen": chat("Q", "A")["messages"], "rejected": chat("R", "A")["messages"]}], {}, "differ in message 1"),
        ([chat("Q", "A"), chat("Q") | FORMS["messages"]], {}, "the rows before it are not"),
        ([chat("Q", "A")], {"objective": "orpo"}, "is not a preference pair"),
    ],
)
def test_what_is_not_a_pair_is_refused(inspect, rows, options, cause):
    assert cause in inspect(json.dumps(rows), **options).error(2)["message"]
