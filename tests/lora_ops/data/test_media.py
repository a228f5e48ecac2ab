"""A row with audio, with video, or with an image in a place that mlkit does not read is refused."""

import json
from pathlib import Path

import pytest

from tests.lora_ops.data.test_sources import parquet
from tests.workspace import chat, write_jsonl

PLAIN = chat("What is this?", "A kite.")
USER, REPLY = PLAIN["messages"]
QUESTION = {"type": "text", "text": "What is this?"}


def with_part(part):
    return {"messages": [USER | {"content": [part, QUESTION]}, REPLY]}


LAYOUTS = {
    "videos": PLAIN | {"videos": ["1"]},
    "audios": PLAIN | {"audios": ["1"]},
    "rejected images": PLAIN | {"rejected_images": ["1"]},
    "a file in any column": {"question": "Q", "answer": "A", "scan": "scans/1.PNG"},
    "inline data in any column": {"question": "Q", "answer": "A", "figure": "data:image/png;base64,AAAA"},
    "base64 in any column": {"question": "Q", "answer": "A", "figure": "/9j/4AAQSkZJRg"},
    "an image in the metadata": {"question": "Q", "answer": "A", "metadata": {"image": "1.jpg"}},
    "inline data in Markdown": chat("What is this? ![](data:image/png;base64,AAAA)", "A kite."),
    "parts as text": chat(json.dumps([QUESTION, {"type": "image", "image": "1.jpg"}]), "A kite."),
    "a caption": {"text": "A kite.", "image": {"path": "1"}},
    "a part without a type": with_part({"image": "1.jpg", "text": "Q"}),
    "a LlamaFactory part": with_part({"type": "video_url", "value": "1.mp4"}),
    "a message's own images": {"messages": [USER | {"images": ["AAAA"]}, REPLY]},
    "a placeholder": chat("<image>\nWhat is this?", "A kite."),
    "a last placeholder": chat("What is this?\n<image>", "A kite."),
    "an audio placeholder": chat("<audio>What is said?", "Hello."),
    "a path in tags": chat("Picture 1: <img>scans/1.jpg</img>\nWhat is this?", "A kite."),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_with_media_is_refused(inspect, layout):
    assert "image, audio or video" in inspect(json.dumps(LAYOUTS[layout])).error(2)["message"]


def test_only_the_rows_with_media_are_skipped(inspect):
    rows = [PLAIN | {"figure": {"bytes": None}}, PLAIN | {"figure": {"bytes": b"\x89PNG..."}}]
    result = inspect(parquet(rows), skip_invalid=True).result
    assert [sample["row"] for sample in result["samples"]] == ["row 1"]
    assert [note["row"] for note in result["row_notes"]] == ["row 2"]


@pytest.mark.parametrize(
    "row",
    [
        PLAIN | {"images": [], "video": None, "audio": ""},
        PLAIN | {"url": "https://example.com/1.jpg", "image_count": 2},
        chat("How do I use the <video> tag?", "Like this."),
        chat("<image>\n<url>1.png</url>\n</image>\nIs this valid RSS?", "Yes."),
        chat("Rename 1.jpg", "mv 1.jpg 2.jpg"),
    ],
)
def test_text_that_only_mentions_media_is_read(inspect, row):
    assert inspect(json.dumps(row)).result["rows"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("command", "output"), [("train", "out"), ("eval", None), ("predict", "replies.jsonl")])
def test_every_command_refuses_it(mlkit, model, command, output):
    data = write_jsonl(Path("rows.jsonl"), [LAYOUTS["videos"]])
    options = {"output": output} if output else {}
    assert mlkit(f"optimize {command}", model=model, data=data, **options).error(2)["code"] == "invalid_row"
