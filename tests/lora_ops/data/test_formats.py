"""The columns of a row decide its format, and whatever is left out is reported."""

import json

import pytest

from lora_ops.data.records import MAX_MESSAGES
from tests.workspace import chat

QA = "|user:Q|assistant:[A]"
USER, REPLY = chat("Q", "A")["messages"]
FORMATS = [
    ("messages", chat("Q", "A", "R", "B"), QA + "|user:R|assistant:[B]"),
    ("messages", chat("Q", "A") | {"prompt": "Q", "completion": "A"}, QA),
    ("messages", {"messages": json.dumps([USER, REPLY])}, QA),
    ("messages", [USER, REPLY], QA),
    (
        "messages",
        {"messages": [USER | {"content": [{"type": "text", "text": "Q"}]}, REPLY | {"role": "Assistant"}]},
        QA,
    ),
    ("messages", {"messages": [USER, REPLY | {"weight": 0}, USER, REPLY]}, "|user:Q|assistant:A" + QA),
    ("messages", {"messages": [USER, REPLY | {"content": None}, USER, REPLY]}, "|user:Q|assistant:" + QA),
    ("messages", {"messages": [{"role": "developer", "content": "S"}, USER, REPLY]}, "|system:S" + QA),
    (
        "sharegpt",
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        "|system:S" + QA,
    ),
    ("alpaca", {"instruction": "Q", "input": "", "output": "A", "text": "Q A"}, QA),
    ("alpaca", {"instruction": "Q", "input": "I", "output": "A"}, "|user:Q\n\nI|assistant:[A]"),
    ("alpaca", {"instruction": "Q", "context": "C", "response": "A"}, "|user:Q\n\nC|assistant:[A]"),
    ("alpaca", {"instruction": "Q", "input": "I", "context": "C", "output": "A"}, "|user:Q\n\nI\n\nC|assistant:[A]"),
    ("prompt_completion", {"prompt": json.dumps([USER]), "completion": json.dumps([REPLY])}, QA),
    ("alpaca", {"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, QA + QA),
    ("prompt_completion", {"prompt": "Q", "completion": "A"}, QA),
    ("prompt_completion", {"input": "Q", "output": "A"}, QA),
    ("prompt_completion", {"prompt": [USER, REPLY, USER], "completion": [REPLY]}, "|user:Q|assistant:A" + QA),
    ("question_answer", {"question": "Q", "answer": 0}, "|user:Q|assistant:[0]"),
    ("text", {"text": "Plain"}, "<s>[Plain</s>]"),
    ("text", {"text": "<s>Plain</s>"}, "<s>[Plain</s>]"),
]


@pytest.mark.parametrize(("name", "row", "expected"), FORMATS)
def test_formats_are_detected(inspect, marked, name, row, expected):
    assert inspect(json.dumps([row])).result["format"] == name
    assert marked(json.dumps([row])) == [expected]


def test_columns_can_be_named(inspect, marked):
    content = "Ticket,The Issue,Fix,input\n1,Q,A,I\n"
    options = {"prompt_column": "the issue", "response_column": "FIX"}
    assert marked(content, **options) == [QA]
    assert "without its columns Ticket, input" in inspect(content, **options).result["warnings"][0]
    assert marked("question,fix\nQ,A\n", response_column="fix") == [QA]
    assert "Columns found: Ticket" in inspect(content, prompt_column="x", response_column="Fix").error(2)["message"]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        (None, "messages is null, not a list"),
        ([USER, "A"], "in message 2, there is text instead of an object"),
        ([USER, {"role": "robot", "content": "A"}], "the role is 'robot'"),
        ([USER, {"role": "assistant", "text": "A"}], "no content, only role, text"),
        ([USER | {"content": [{"type": "video_url"}]}, REPLY], "of type video_url"),
        ([USER, REPLY | {"tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}], "not valid JSON"),
        ([USER] * (MAX_MESSAGES + 1), "limit of 1,000 messages"),
    ],
)
def test_invalid_messages_are_refused(inspect, messages, problem):
    assert problem in inspect(json.dumps({"id": 1, "messages": messages})).error(2)["message"]


def test_rows_that_lose_something_are_counted_and_named(inspect):
    rows = [chat("Q", "A"), chat("Q"), chat("Q", " "), chat("Q" * 40, "A"), chat("Q", "A" * 40)]
    result = inspect("\n".join(map(json.dumps, rows)), max_length=30).result
    assert [(note["row"], note["kind"]) for note in result["row_notes"]] == [
        *((f"line {n}", "nothing_to_learn") for n in (2, 3, 4)),
        ("line 5", "truncated"),
    ]
    assert result["rows"] == 2
    assert result["skipped_rows"] == 3
    assert result["truncated_rows"] == 1
    assert result["tokens"] == 23 + 30
    assert result["supervised_tokens"] == 2 + 10
    assert sum(each["rows"] for each in result["lengths"]) == 2
    assert "line 2, line 3, line 4" in result["warnings"][0]


def test_no_row_left_is_an_error(inspect):
    assert "past --max-length 8" in inspect(json.dumps(chat("Q", "A")), max_length=8).error(2)["message"]


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ([{"text": "a"}, {"text": "b", "prompt": "Q"}], "without its columns prompt"),
        ([{"messages": [USER, REPLY | {"reasoning_content": "R"}]}], "no field for reasoning"),
    ],
)
def test_what_is_left_out_is_reported(inspect, rows, warning):
    assert warning in inspect(json.dumps(rows)).result["warnings"][0]


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ({"input": "I", "output": "A"}, {"instruction": "Q", "output": "A"}),
        ({"input": "I", "output": "A"}, {"instruction": "Q", "input": "", "output": "A"}),
        ({"text": "T"}, {"text": "T", "prompt": "Q", "completion": "A"}),
        ({"prompt": "P", "completion": "C"}, {"prompt": "P", "completion": "C"} | chat("Q", "A")),
    ],
)
def test_a_column_that_the_first_row_lacks_is_kept_in_the_others(inspect, marked, first, later):
    content = json.dumps([first, later])
    assert marked(content) == [*marked(json.dumps([first])), QA]
    assert "its rows have different columns" in inspect(content).result["warnings"][0]


@pytest.mark.parametrize("flag", ["loss_weight", "loss_scale"])
def test_a_reply_with_a_zero_weight_is_context_only(marked, flag):
    row = {"messages": [USER | {flag: 0.0}, REPLY | {flag: 0.0}, USER, REPLY | {flag: 1.0}]}
    assert marked(json.dumps(row)) == ["|user:Q|assistant:A" + QA]


def test_the_layouts_of_llamafactory_and_ms_swift_give_the_tokens_of_openais(marked):
    calls = [{"name": "clock", "arguments": {"zone": zone}} for zone in ("east", "west")]
    thought = "<think>T</think>"
    result = {"role": "tool", "content": "Noon"}
    openai = [USER, {"role": "assistant", "content": "", "reasoning": "T", "tool_calls": calls}, result, REPLY]
    parts = [{"type": "reasoning", "value": "T"}, *({"type": "tool_call", "value": json.dumps(each)} for each in calls)]
    assert marked(json.dumps([[USER, REPLY | {"content": parts}, result, REPLY]])) == marked(json.dumps([openai]))

    openai[1] = {"role": "assistant", "content": thought, "tool_calls": calls}
    call_turns = [{"role": "tool_call", "content": json.dumps(each)} for each in calls]
    swift = [USER, REPLY | {"content": thought}, *call_turns, result | {"role": "tool_response"}, REPLY]
    assert marked(json.dumps([swift])) == marked(json.dumps([openai]))
