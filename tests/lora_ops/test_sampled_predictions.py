"""`predict` samples, carries columns over, and writes chats that `train` reads."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lora_ops.evaluation.predictions import PredictionsFile
from tests.rollouts import save_model_that_stops
from tests.workspace import chat, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def predict(mlkit, tmp_path):
    model = save_model_that_stops(tmp_path / "model")
    defaults = {"model": model, "data": "rows.jsonl", "output": "out.jsonl", "max_tokens": 6, "dtype": "float32"}
    return lambda **options: mlkit("optimize predict", **defaults | options)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def test_a_line_has_its_rows_other_columns_and_all_of_its_prompts_references(predict):
    rows = [{"prompt": "Hi", "completion": "Hello", "sample": "mine"}, {"prompt": "Hi", "completion": "Hey"}]
    write_jsonl(Path("rows.jsonl"), rows)
    assert predict().result["rows"] == 2
    first, second = lines_of("out.jsonl")
    assert first["sample"] == 0
    assert first["columns"] == {"sample": "mine"}
    assert "columns" not in second
    assert second["reference"] == "Hey"
    assert second["references"] == ["Hello", "Hey"]


def test_columns_that_json_has_no_form_for_are_still_json(predict):
    pq.write_table(pa.table({"prompt": ["Hi"], "score": [float("nan")], "blob": [b"ab"]}), "rows.parquet")
    assert predict(data="rows.parquet").code == 0
    assert lines_of("out.jsonl")[0]["columns"] == {"score": None, "blob": "YWI="}


def test_interrupted_sampling_goes_on_to_the_same_file(predict, monkeypatch):
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"Say {n}"} for n in range(3)])
    options = {"samples": 3, "temperature": 1, "top_p": 0.95}
    assert predict(output="whole.jsonl", **options).result["rows"] == 9
    whole = lines_of("whole.jsonl")
    assert [(line["row"], line["sample"]) for line in whole] == [(f"line {n}", s) for n in (1, 2, 3) for s in range(3)]
    assert len({line["prediction"] for line in whole}) > 4
    add = PredictionsFile.add

    def add_four(file, *arguments):
        if len(file.lines) == 4:
            raise KeyboardInterrupt
        add(file, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(PredictionsFile, "add", add_four)
        predict(**options).error(130)
    assert predict(seed=1, **options).error(2)["code"] == "output_exists"
    assert "Continuing after the 4 rows" in predict(**options).err
    assert lines_of("out.jsonl") == whole


def test_train_learns_only_the_finished_new_replies_of_the_written_chats(predict, mlkit):
    write_jsonl(Path("rows.jsonl"), [chat("Hi", "Earlier", f"Say {n}", "Replaced") | {"id": n} for n in range(3)])
    options = {"samples": 6, "temperature": 1, "system": "Be brief."}
    result = predict(format="messages", **options).result
    predict(output="plain.jsonl", **options)
    finished = [line["prediction"] for line in lines_of("plain.jsonl") if line["finish_reason"] == "stop"]
    assert 0 < result["cut_replies"] == 18 - len(finished) < 18

    inspected = mlkit("optimize inspect", model="model", data="out.jsonl", samples=18).result
    assert [sample["supervised_text"] for sample in inspected["samples"]] == [
        f"{text}<|im_end|>" for text in finished if text.strip()
    ]
    assert inspected["samples"][0]["segments"][0]["text"].startswith("<|im_start|>system\nBe brief.")
    assert not [warning for warning in inspected["warnings"] if "column" in warning or "key" in warning]


def test_plain_text_has_no_messages_to_write(predict):
    write_jsonl(Path("rows.jsonl"), [{"text": "Once upon a time"}])
    assert "no messages to write" in predict(format="messages").error(2)["message"]
