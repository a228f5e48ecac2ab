"""The local store, a replay of ClearML server 2.3.0 and a live server all answer alike."""

import csv
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("source")

PROJECT = "LLM/finetune/lora"
MAIN = "lora-r16"
FAILED = "lora-r64-oom"
BEST = "lr=1e-3 (v2) [best]+"


def names(outcome):
    return [item["name"] for item in outcome.result["items"]]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--name", "LORA-R"], [FAILED, MAIN]),
        (["--name", "(v2) [best]+"], [BEST]),
        (["--name", "RÉSUMÉ"], ["微调 résumé 🚀"]),
        (["--name", "lora.r"], []),
        (["--tag", "lora", "--tag", "baseline"], [MAIN]),
        (["--tag", "-dash"], [BEST]),
        (["--tag", "lora", "--status", "failed"], [FAILED]),
        (["--name", "lora", "--type", "testing"], []),
        (["--name", "lora", "--since", "2000-01-01", "--order", "asc"], [MAIN, FAILED]),
        (["--name", "lora", "--until", "2000-01-01"], []),
        (["--sort", "loss/val"], [BEST, MAIN]),
        (["--sort", "max(loss/val)", "--order", "desc"], [MAIN, BEST]),
        (["--where", "loss/val<1"], [BEST]),
        (["--where", "loss/val<=1"], [BEST, MAIN]),
        (["--where", "min(loss/val)>0.4", "--where", "loss/val==1"], [MAIN]),
    ],
)
def test_filters(mlkit, flags, expected):
    outcome = mlkit("tasks list", *flags, project="LLM")
    assert names(outcome) == expected
    assert outcome.result["total"] == len(expected)


def test_pages_have_true_totals_and_lose_nothing(mlkit, source):
    whole = mlkit("tasks list", project=PROJECT, all=True).result
    cursor = {}
    paged = []
    while True:
        page = mlkit("tasks list", project=PROJECT, limit=4, **cursor).result
        assert page["total"] == len(whole["items"])
        assert page["source"] == source
        paged += page["items"]
        if not page["next_cursor"]:
            break
        cursor = {"cursor": page["next_cursor"]}
    assert paged == whole["items"]
    assert {item["project"] for item in paged} == {PROJECT}  # not its sibling, lora-v2
    assert mlkit("tasks list", project="LLM", **cursor).error(2)["code"] == "bad_cursor"


def test_search_and_user(mlkit):
    found = mlkit("tasks search", "BASELINE").result["items"]
    assert [item["name"] for item in found] == [MAIN]
    assert MAIN in names(mlkit("tasks list", user=found[0]["user"], project=PROJECT))
    assert mlkit("tasks list", user="nobody at all").error(3)["code"] == "user_not_found"


def test_projects_and_stats(mlkit):
    assert names(mlkit("tasks projects", "finetune/LORA")) == [PROJECT, f"{PROJECT}-v2"]
    stats = mlkit("tasks stats", PROJECT).result
    tasks = mlkit("tasks list", project=PROJECT, all=True).result["items"]
    assert stats["total_tasks"] == len(tasks) == sum(stats["task_types"].values())
    statuses = [task["status"] for task in tasks]
    assert stats["status_breakdown"] == {status: statuses.count(status) for status in statuses}
    assert PROJECT in mlkit("tasks list", project="LLM/finetune/lroa").error(3)["hint"]


def test_ids_prefixes_and_near_matches(mlkit, task):
    full = task(MAIN)
    assert mlkit("tasks show", full[:9]).result == mlkit("tasks show", full).result
    for wrong in (full[:-1] + "z", MAIN.upper()):
        assert full in mlkit("tasks show", wrong).error(3)["hint"]


def test_a_failed_task_gives_its_reason(mlkit, task):
    assert "CUDA out of memory" in mlkit("tasks show", task(FAILED)).result["status_reason"]
    assert "CUDA out of memory" in mlkit("tasks wait", task(FAILED)).error(1)["message"]
    assert mlkit("tasks wait", task(MAIN), timeout=1).result["status"] == "completed"


def test_parameters_are_typed_as_stored(mlkit, task):
    arguments = mlkit("tasks params", task(MAIN)).result["parameters"]["Args"]
    assert repr(arguments) == repr({"lr": 1e-3, "epochs": 3, "bf16": True, "resume": None, "run_id": "007"})


def test_metrics_are_exact(mlkit, task):
    (series,) = mlkit("tasks metrics", task(MAIN), metric="loss/val").result["metrics"]
    ends = [series[f"{end}_{part}"] for end in ("last", "min", "max") for part in ("value", "step")]
    assert ends == [1.0, 99, 0.8, 50, 2.1, 0]
    assert series["iterations"] == 5
    assert series["curve"] is None
    rows = mlkit("tasks metrics", task(MAIN), metric="loss", all=True, format="csv", json=False).out.splitlines()
    assert len(rows) == 106
    assert rows[0] == "metric,variant,step,value"
    assert rows[-1] == "loss,val,99,1.0"
    assert "loss/val" in mlkit("tasks metrics", task(MAIN), metric="loss/vall").error(3)["hint"]


@pytest.mark.slow
def test_compare(mlkit, task):
    main, failed = mlkit("tasks compare", task(MAIN), task(FAILED)).result["tasks"]
    assert main["parameters"]["Args/lr"] == 0.001
    assert failed["parameters"]["Args/lr"] == 0.1
    assert "Args/epochs" not in main["parameters"]
    drawn = mlkit("tasks compare", task(MAIN), task(BEST), metric="loss/val", plot=True, json=False).out
    assert f"• {MAIN}" in drawn
    assert f"x {BEST}" in drawn
    rows = mlkit("tasks compare", task(MAIN), task(BEST), metric="loss/val", points=9, format="csv", json=False).out
    assert rows.splitlines()[-1] == f"{task(BEST)},loss,val,2,0.4"
    picture = mlkit("tasks compare", task(MAIN), task(BEST), metric="loss", png="c.png").result["png"]
    assert Path(picture).stat().st_size > 5000


@pytest.mark.parametrize(
    ("name", "condition", "exit_code"),
    [
        (BEST, "loss/val<0.9", 0),
        (MAIN, "loss/val<0.9", 6),
        (MAIN, "min(loss/val) < 0.9", 0),
        (MAIN, "loss/test<100", 6),
        (MAIN, "loss<100", 6),
        (BEST, "loss<100", 6),
        (FAILED, "loss/train<0.9", 6),
        (BEST, "loss/val<baseline", 0),
        (BEST, "loss/val<baseline-70%", 6),
        (BEST, "loss/val<=baseline*0.4", 0),
        (BEST, "loss/train<baseline+100", 6),
        (MAIN, "loss/val=1", 2),
    ],
)
@pytest.mark.slow
def test_check(mlkit, task, name, condition, exit_code):
    baseline = {"baseline": task(MAIN)} if "baseline" in condition else {}
    assert mlkit("tasks check", task(name), condition, **baseline).code == exit_code


def test_the_tail_of_a_log(mlkit, task):
    log = mlkit("tasks logs", task("chatty"), tail=6).result
    # Three lines share each millisecond, within which a server keeps no order.
    assert sorted(line["text"] for line in log["lines"]) == [f"line {number}" for number in range(11_994, 12_000)]
    assert log["truncated"]


def test_models(mlkit, task):
    (model,) = mlkit("models list", task=task(MAIN), framework="pytorch", project="LLM").result["items"]
    assert mlkit("models show", model["id"]).result["model"]["configuration"] == {"r": 16}
    assert [each["id"] for each in mlkit("models show", task=task(MAIN)).result["output"]] == [model["id"]]
    assert mlkit("models artifacts", model["id"]).result["output_models"][0]["url"].startswith(model["url"])
    assert model["id"] in mlkit("models show", "LORA-R16").error(3)["hint"]


@pytest.mark.slow
def test_every_view_renders(mlkit, task):
    main = task(MAIN)
    for command, word in {
        f"tasks list --project {PROJECT}": MAIN,
        f"tasks show {main}": "completed",
        f"tasks params {main}": '"007"',
        f"tasks metrics {main} --metric loss": "0.515",
        f"tasks artifacts {main}": "adapter",
        f"tasks stats {PROJECT}": "training",
        f"tasks check {main} loss/val<2": "pass",
        f"models list --project {PROJECT}": "PyTorch",
        f"models show --task {main}": '{"r": 16}',
        f"models artifacts {main}": "output",
    }.items():
        assert word in mlkit(command, json=False).out
    rows = csv.DictReader(
        mlkit("tasks list", project="LLM", sort="loss/val", format="csv", json=False).out.splitlines()
    )
    assert [(row["name"], row["loss/val"]) for row in rows] == [(BEST, "0.4"), (MAIN, "1.0")]
