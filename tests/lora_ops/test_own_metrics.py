"""`eval` scores with a user's function, row by row, with several samples, and beside another adapter."""

import json
import math
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean

import pytest

from tests.workspace import chat, write_jsonl

pytestmark = pytest.mark.slow

SCORES = """
def level_of(level):
    return level

def is_even(completion_ids):
    return [ids[0] % 2 == 0 for ids in completion_ids]

def turns(prompts, references):
    return [len(prompt) + len(own[0]) / 100 for prompt, own in zip(prompts, references)]
"""


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


@pytest.fixture
def evaluate(mlkit, model):
    Path("scores,v1").mkdir()
    Path("scores,v1/s.py").write_text(SCORES)
    Path("s.py").write_text(SCORES)
    rows = [{"id": n, "prompt": f"Say {n % 5}", "completion": "ha" * (1 + n), "level": n} for n in range(6)]
    write_jsonl(Path("rows.jsonl"), rows)

    def run(*flags, **options):
        subject = {} if "adapter" in options else {"model": model}
        return mlkit("optimize eval", *flags, **{"data": "rows.jsonl", "dtype": "float32"} | subject | options)

    return run


def test_a_function_is_a_metric_like_any_other(evaluate):
    scores = f"chrf,{Path.cwd()}/scores,v1/s.py:level_of"
    result = evaluate("--check=level_of>2", metric=scores, max_tokens=3, output="rows/out.jsonl").result
    # The first and the last row have one prompt, which counts once, with the mean of their levels.
    assert result["metrics"]["level_of"] == pytest.approx(fmean([2.5, 1, 2, 3, 4]))
    low, high = result["intervals"]["level_of"]
    assert 1 < low < 2.5 < high < 4
    assert result["passed"]
    assert [(line["id"], line["scores"]["level_of"]) for line in lines_of("rows/out.jsonl")] == [
        (n, n) for n in range(6)
    ]
    assert evaluate("--check=level_of>3", metric="s.py:level_of", max_tokens=1).code == 6


def test_a_function_gets_each_turns_own_prompt_and_reference(evaluate):
    write_jsonl(Path("chats.jsonl"), [chat("Hi", "a", "More", "bb")])
    assert evaluate(data="chats.jsonl", metric="s.py:turns", max_tokens=1, output="out.jsonl").code == 0
    assert [line["scores"]["turns"] for line in lines_of("out.jsonl")] == [1.01, 3.02]


@pytest.mark.parametrize("kind", ["replies", "pairs"])
def test_each_rows_loss_is_what_it_has_alone_and_the_worst_come_first(evaluate, train, kind):
    adapter = train(max_steps=2).result["adapter"]
    if kind == "pairs":
        write_jsonl(
            Path("rows.jsonl"), [{"prompt": f"Q{n}", "chosen": "ha" * n, "rejected": "No"} for n in range(1, 7)]
        )
    result = evaluate(adapter=adapter, output="out.jsonl").result
    lines = lines_of("out.jsonl")
    write_jsonl(Path("one.jsonl"), lines_of("rows.jsonl")[3:4])
    assert lines[3]["loss"] == pytest.approx(evaluate(adapter=adapter, data="one.jsonl").result["loss"], rel=1e-5)
    by_loss = sorted(lines, key=lambda line: -line["loss"])
    assert [row["row"] for row in result["worst_rows"]] == [line["row"] for line in by_loss[:5]]
    assert result["worst_rows"][0]["reference"] == by_loss[0]["reference"]


def test_the_report_shows_the_rows_with_the_lowest_score(evaluate):
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"Say {n}", "level": n} for n in (5, 1, 4, 0)])
    report = evaluate(metric="s.py:level_of", max_tokens=1, json=False).out
    _, first, second, *_ = report[report.index("worst rows") :].splitlines()
    assert first.startswith("line 4")
    assert second.startswith("line 2")


def test_rows_with_one_prompt_keep_their_own_labels(evaluate):
    write_jsonl(Path("rows.jsonl"), [{"prompt": "2+2", "ground_truth": label} for label in ("4", "wrong")])
    assert evaluate(metric="s.py:turns", max_tokens=1, output="out.jsonl").result["metrics"] == {"turns": 3.01}
    assert [line["reference"] for line in lines_of("out.jsonl")] == ["4", "wrong"]


@pytest.mark.parametrize(("figure", "samples"), [("chrf@4", 4), ("exact_match@8", 4), ("exact_match@1", 1)])
def test_a_pass_at_k_that_will_not_be_given_is_refused_at_once(evaluate, figure, samples):
    assert evaluate(check=f"{figure}>0", samples=samples, temperature=1).error(2)["code"] == "bad_condition"


def test_two_dpo_losses_are_measured_from_one_reference(evaluate, train):
    sft = train(max_steps=2, output="sft").result["adapter"]
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"Q{n}", "chosen": "Yes", "rejected": "ha"} for n in range(4)])
    dpo = train(adapter=sft, data="rows.jsonl", max_steps=2).result["adapter"]
    result = evaluate(adapter=dpo, compare_with=sft, output="out.jsonl").result
    assert result["compared_with"]["loss"] == pytest.approx(math.log(2))  # That adapter is the reference.
    assert result["differences"]["loss"]["interval"][1] < 0
    assert lines_of("out.jsonl")[0]["baseline"]["loss"] == pytest.approx(math.log(2))


def test_adapters_that_read_other_columns_are_not_compared(evaluate, train):
    Path("c.csv").write_text("q1,a1,q2,a2\nHi,Hello,Bye,Later\n")
    for n in (1, 2):
        assert train(data="c.csv", prompt_column=f"q{n}", response_column=f"a{n}", output=f"a{n}").code == 0
    options = {"adapter": "a1", "compare_with": "a2", "data": "c.csv"}
    assert "cannot be paired" in evaluate(metric="chrf", **options).error(2)["message"]
    outcome = evaluate(check="loss<baseline+99", **options)
    assert outcome.code == 6
    assert json.loads(outcome.out)["differences"] == {}


def test_the_output_replaces_no_file_unasked(evaluate):
    assert evaluate(output="rows.jsonl", overwrite=True).error(2)["code"] == "bad_path"
    assert evaluate(output="s.py", overwrite=True, metric="s.py:is_even").error(2)["code"] == "bad_path"
    Path("out.jsonl").write_text("Mine")
    assert evaluate(output="out.jsonl").error(2)["code"] == "output_exists"
    assert evaluate(output="out.jsonl", overwrite=True).result["output"] == str(Path("out.jsonl").resolve())


def test_samples_give_pass_at_k_and_follow_the_seed(evaluate):
    options = {"metric": "s.py:is_even", "samples": 4, "temperature": 2, "max_tokens": 1}
    result = evaluate("--check=is_even@4>0.5", output="out.jsonl", **options).result
    lines = lines_of("out.jsonl")[:20]  # The last row has the first one's replies.
    assert [line["sample"] for line in lines] == 5 * [0, 1, 2, 3]
    values = [line["scores"]["is_even"] for line in lines]
    assert result["replies"] == 20
    assert result["metrics"]["is_even"] == pytest.approx(fmean(values))
    assert result["pass_at_k"]["is_even"]["4"] == fmean(any(values[start : start + 4]) for start in range(0, 20, 4))
    assert evaluate(**options).result["samples"] == result["samples"]
    assert evaluate(seed=1, **options).result["samples"] != result["samples"]
    assert "--samples needs a --temperature" in evaluate(samples=2).error(2)["message"]


def test_each_of_two_adapters_is_measured_as_it_would_be_alone(evaluate, train):
    first = train(max_steps=3, output="first").result["adapter"]
    second = train(max_steps=1, system="Be brief.", quantize="nf4", output="second").result["adapter"]
    options = {"metric": "chrf", "max_tokens": 4}
    result = evaluate("--check=loss<baseline", adapter=first, compare_with=second, **options).result
    alone = evaluate(adapter=second, **options).result
    assert result["compared_with"]["loss"] == alone["loss"]
    assert result["compared_with"]["metrics"] == alone["metrics"]
    assert result["base_loss"] is None
    difference = result["differences"]["loss"]
    assert difference["value"] == pytest.approx(result["loss"] - alone["loss"], rel=1e-4)
    assert difference["interval"][0] < difference["value"] < difference["interval"][1] < 0
    assert result["differences"]["chrf"]["value"] == pytest.approx(result["metrics"]["chrf"] - alone["metrics"]["chrf"])
    assert "other adapter" in evaluate(adapter=first, compare_with=second, json=False, **options).out
    assert evaluate(adapter=first, compare=True, **options).result["differences"].keys() == {"loss", "chrf"}


@pytest.mark.usefixtures("evaluate")
def test_a_function_validates_a_run_and_only_its_flag_can_name_it(train, mlkit):
    Path("v.py").write_text(
        "def f(completions, trainer_state):\n  return [1 / (2 - trainer_state.global_step)] * len(completions)"
    )
    hint = train(eval_fraction=0.2, eval_every=1, eval_metric="v.py:f").error(1)["hint"]
    assert mlkit("optimize train", output="out", resume=True).error(2)["code"] == "function_needs_flag"
    Path("v.py").write_text("def f(completions):\n  return [0.5] * len(completions)")
    result = mlkit("", *shlex.split(hint.partition("mlkit ")[2])).result
    assert result["metrics"] == {"f": 0.5}
    assert mlkit("optimize train", config="out/mlkit_settings.yaml").error(2)["code"] == "function_needs_flag"
    assert "Rename the function" in train(eval_metric="v.py:loss").error(2)["message"]


def test_the_example_judge_asks_an_endpoint(evaluate, monkeypatch):
    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            case = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][1]["content"]
            verdicts = {"Say 1": "It agrees. YES", "Say 2": "I cannot tell."}
            content = verdicts.get(case.removeprefix("Question: ")[:5], "NO")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("JUDGE_MODEL", "judge")
        judge = Path(__file__).parents[2] / "examples" / "judge.py"
        result = evaluate(metric=f"{judge}:agrees", max_tokens=1, output="out.jsonl").result
        server.shutdown()
    assert result["metrics"] == {"agrees": 0.25}
    assert "agrees returned None for 1 of 6 replies" in result["warnings"][-1]
    assert lines_of("out.jsonl")[1]["extras"] == {"judgement": "It agrees. YES"}
