"""A user's reward function gets TRL's arguments, runs only when a flag names it, and cannot lose a run."""

import datetime
import hashlib
import json
import shlex
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file, save_file

from lora_ops.training.state import read_state
from mlkit_core.store.run_file import CHECKPOINT_FILE
from tests.rollouts import REWARDS, write_rewards
from tests.workspace import wait_until, write_jsonl

pytestmark = pytest.mark.slow

RECORDING = """
import asyncio, json
from helper import ONE

async def f(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
    await asyncio.sleep(0)
    print("This must not reach standard output.")
    seen = {"prompts": prompts, "completions": completions, "ids": completion_ids, **columns}
    json.dump(seen | {"step": trainer_state.global_step}, open("seen.json", "w"), default=repr)
    log_metric("mine", 7)
    log_extra("remark", ["fine"] * len(prompts))
    return [ONE * len(ids) for ids in completion_ids]
"""


@pytest.fixture
def arguments_for(sample_and_train):
    """Return a function that trains on some data, and gives the arguments of the reward's last call."""
    Path("code").mkdir()
    write_rewards(RECORDING, "code/rewards.py")
    write_rewards("ONE = 1", "code/helper.py")

    def run(data, **options):
        result = sample_and_train(reward="code/rewards.py:f", data=data, max_steps=2, **options).result
        return json.loads(Path("seen.json").read_text()), result

    return run


def test_a_chats_prompts_and_completions_are_messages(arguments_for, mlkit):
    chat = [{"role": "user", "content": "Hi"}]
    rows = [{"prompt": chat, "answer": {"any": ["shape"]}}, {"prompt": chat, "answer": 2, "only here": True}]
    seen, result = arguments_for(write_jsonl(Path("rows.jsonl"), rows), system="Be brief.")
    assert seen["prompts"] == 8 * [[{"role": "system", "content": "Be brief."}, *chat]]
    assert [[message["role"] for message in completion] for completion in seen["completions"]] == 8 * [["assistant"]]
    by_reply = list(zip(seen["answer"], seen["only here"], strict=True))
    assert by_reply.count(({"any": ["shape"]}, None)) == by_reply.count((2, True)) == 4
    assert seen["step"] == 1
    assert result["rollout_metrics"]["logged.mine"] == 7
    assert not [warning for warning in result["warnings"] if "column" in warning]
    assert "remark fine" in mlkit("tasks logs", result["task_id"], json=False).out


def test_a_string_prompts_completions_are_strings_and_columns_keep_their_types(arguments_for):
    pq.write_table(pa.table({"question": ["Hi"], "answer": [[1, 2]], "day": [datetime.date(2020, 1, 2)]}), "a.parquet")
    seen, _ = arguments_for("a.parquet")
    assert seen["prompts"] == 4 * ["Hi"]
    assert all(isinstance(completion, str) for completion in seen["completions"])
    assert seen["answer"] == 4 * [[1, 2]]
    assert seen["day"] == 4 * ["datetime.date(2020, 1, 2)"]


FAILURES = {
    "raises": ("{}['key']", "raised KeyError at line 6 ('key')"),
    "exits": ("sys.exit(3)", "raised SystemExit at line 6"),
    "crashes": ("os.abort()", "crashed (the process was killed by signal 6)"),
    "hangs": ("time.sleep(60)", "did not return within 1 s"),
    "one value": ("return [1.0]", "returned a list of 1 for 4 replies"),
    "no list": ("return 1.0", "returned 1.0, and not a list"),
    "NaN": ("return [float('nan') if n == 4 else 0 for n in level]", "returned nan, which is neither"),
    "text": ("return ['1' if n == 4 else 0 for n in level]", "returned '1', which is neither"),
}
FAILING = """import os, sys, time

def by_ids(completion_ids, level, trainer_state):
    if trainer_state.global_step < 2 or 4 not in level:
        return [sum(ids) % 5 for ids in completion_ids]
    {}
"""


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.exhaustive
def test_a_failure_names_the_function_and_the_row(sample_and_train, failure):
    statement, words = FAILURES[failure]
    write_rewards(FAILING.format(statement))
    error = sample_and_train(
        reward="rewards.py:by_ids", max_steps=4, function_timeout=1 if failure == "hangs" else 60
    ).error(1)
    assert error["code"] == "function_failed"
    assert error["message"].startswith(f"For prompts.jsonl, line 5, the function rewards.py:by_ids {words}")


def test_a_mended_function_resumes_the_run_only_with_the_flag(sample_and_train, mlkit):
    write_rewards(FAILING.format("1 / 0"))
    hint = sample_and_train(reward="rewards.py:by_ids", max_steps=4).error(1)["hint"]
    write_rewards()
    refusal = mlkit("optimize train", output="out", resume=True).error(2)
    assert refusal["code"] == "function_needs_flag"
    assert refusal["hint"].endswith(f"--reward {Path.cwd()}/rewards.py:by_ids")
    assert mlkit("optimize train", output="out", resume=True, reward="rewards.py:by_row").code == 2

    resumed = mlkit("", *shlex.split(hint.partition("mlkit ")[2])).result
    assert any("rewards.py has changed" in warning for warning in resumed["warnings"])
    assert resumed["function_files"] == {f"{Path.cwd()}/rewards.py": hashlib.sha256(REWARDS.encode()).hexdigest()}
    whole = sample_and_train(reward="rewards.py:by_ids", max_steps=4, output="whole").result
    assert resumed["final_loss"] == whole["final_loss"]


def test_a_checkpoint_cannot_name_a_function_in_any_form(sample_and_train, mlkit):
    write_rewards(FAILING.format("1 / 0"))
    sample_and_train(reward="rewards.py:by_ids", max_steps=4).error(1)
    path = Path("out", CHECKPOINT_FILE)
    state = read_state(path.parent)
    (state.settings["reward"],) = state.settings["reward"]
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, state.as_metadata())
    assert mlkit("optimize train", output="out", resume=True).error(2)["code"] == "function_needs_flag"


def test_validations_from_before_a_mend_do_not_choose_the_adapter(sample_and_train, mlkit):
    source = "def f(completion_ids, trainer_state):\n    return [{} for ids in completion_ids]"
    write_rewards(source.format("1000 + sum(ids) / (trainer_state.global_step < 2)"))
    sample_and_train(reward="rewards.py:f", max_steps=3, eval_fraction=0.3, eval_every=1).error(1)
    write_rewards(source.format("sum(ids) % 2"))
    result = mlkit("optimize train", output="out", resume=True, reward="rewards.py:f").result
    assert result["best_step"] >= 2
    assert result["reward"] <= 1
    assert result["base_reward"] is None


STARTS_PROCESSES = """
import multiprocessing, subprocess, time
from helper import VALUE

log = open(f"log-{VALUE}", "w")

def NAME(completions):
    worker = multiprocessing.get_context("fork").Process(target=lambda: sum(range(10**12)))
    worker.start()
    time.sleep(0.1)
    worker.terminate()
    worker.join()
    log.write(str(subprocess.Popen(["sleep", "60"]).pid))
    return [VALUE] * len(completions)
"""


def test_each_file_behaves_as_a_script_of_its_own_and_leaves_nothing_running(sample_and_train):
    for value, name in enumerate("fg"):
        Path(name).mkdir()
        write_rewards(STARTS_PROCESSES.replace("NAME", name), f"{name}/rewards.v2.py")
        write_rewards(f"VALUE = {value}", f"{name}/helper.py")
    result = sample_and_train("--reward=f/rewards.v2.py:f", "--reward=g/rewards.v2.py:g", max_steps=1).result
    assert result["rollout_metrics"]["rewards.f"] == 0
    assert result["rollout_metrics"]["rewards.g"] == 1
    left_behind = int(Path("log-1").read_text())
    wait_until(lambda: not psutil.pid_exists(left_behind) or psutil.Process(left_behind).status() == "zombie", 10)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def f(:", "raised SyntaxError"),
        ("import absent", "raised ModuleNotFoundError at line 1"),
        ("def g(completions): ...", "has no function f. Choose from g."),
        ("def f(completions, solution): ...", "needs the argument solution"),
    ],
)
def test_a_mistake_in_the_file_is_reported_before_the_model_is_loaded(sample_and_train, monkeypatch, source, words):
    write_rewards(source)
    monkeypatch.setattr("lora_ops.launch.execute.load_for_training", lambda *_: pytest.fail("It was loaded."))
    error = sample_and_train(reward="rewards.py:f").error(2)
    assert words in f"{error['message']} {error['hint']}"


def test_no_file_and_no_plan_can_make_a_function_run(sample_and_train, mlkit, policy):
    first = sample_and_train(
        "--reward=rewards.py:by_ids", "--reward=valid_json", reward_weights="2,3", max_steps=1
    ).result
    write_rewards(f"open('ran', 'w')\n{REWARDS}")
    plan = mlkit("optimize plan", model=policy, data="prompts.jsonl", reward="rewards.py:by_ids").result
    for source in ({"config": "out/mlkit_settings.yaml"}, {"plan": plan["optimization_run_id"]}):
        assert mlkit("optimize train", output="again", **source).error(2)["code"] == "function_needs_flag"
    write_jsonl(Path("chats.jsonl"), [{"prompt": "Hi", "completion": "Hello"}])
    assert mlkit("optimize train", adapter="out", data="chats.jsonl", output="sft").result["objective"] == "sft"
    assert mlkit("optimize eval", adapter="out", data="chats.jsonl").result["objective"] == "sft"
    assert not Path("ran").exists()

    flags = ["--reward=rewards.py:by_ids", "--reward=valid_json"]
    again = mlkit("optimize train", *flags, config="out/mlkit_settings.yaml", output="again").result
    assert again["reward"] == first["reward"]
    swapped = mlkit("optimize train", *flags[::-1], config="out/mlkit_settings.yaml", output="swapped")
    assert "are for by_ids, valid_json" in swapped.error(2)["message"]
    fewer = mlkit("optimize train", flags[0], config="out/mlkit_settings.yaml", reward_weights=1, output="fewer")
    assert "valid_json is not used" in fewer.err
    taught = mlkit("optimize train", config="out/mlkit_settings.yaml", teacher="out", output="taught").result
    assert taught["objective"] == "distill"
