from pathlib import Path

import pytest
import yaml


def saved(folder="out"):
    return yaml.safe_load(Path(folder, "mlkit_settings.yaml").read_text())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.toml", 'rank = 2\nlr = 1e-3\nmax-steps = 1\ntargets = ["q_proj"]\nrslora = true\nname = "007"'),
        ("run.yaml", "rank: 2\nlr: 1e-3\nmax_steps: 1\ntargets: q_proj\nrslora: true\nname: 007\nalpha:"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_flags_take_precedence_over_the_file(train, name, text, encoding):
    Path(name).write_text(text, encoding=encoding, newline="\r\n")
    assert train(config=name, lr=None, rank=3, no_rslora=True).result["steps"] == 1
    expected = {"rank": 3, "alpha": 6, "lr": 0.001, "targets": ["q_proj"], "rslora": False, "name": "007"}
    assert saved().items() >= expected.items()


def test_saved_settings_replay_the_run_from_any_folder(train, mlkit, monkeypatch, tmp_path):
    train(data="chats.jsonl", dropout=0.1, seed=5, dtype="auto", device="cpu", memory_limit="1GiB", tag="a,b")
    assert saved()["dtype"] != "auto"
    monkeypatch.chdir(tmp_path / "out")
    mlkit("optimize train", config="mlkit_settings.yaml", output="../again")
    for name in ("adapter_model.safetensors", "mlkit_settings.yaml"):
        assert Path(name).read_bytes() == Path("../again", name).read_bytes()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("run.toml", "epoch = 2", "epoch in run.toml is not known. Did you mean epochs?"),
        ("run.toml", "rank = -1", "rank in run.toml cannot be -1"),
        ("run.toml", "rank: 1", "line 1"),
        ("run.toml", "trust_remote_code = true", "Pass --trust-remote-code as a flag"),
        ("run.yaml", "rank: [", "line 1"),
        ("run.yaml", "rank: 1\nrank: 2", "rank is set twice"),
        ("run.yaml", "- rank", "does not hold settings"),
    ],
)
def test_a_bad_file_is_explained(train, name, text, words):
    Path(name).write_text(text)
    error = train(config=name).error(2)
    assert words in f"{error['message']} {error['hint']}"


def test_an_adapter_is_continued_in_its_own_shape(train):
    first = train(output="first", rank=2, targets="v_proj,up_proj", batch_size=10, epochs=5).result
    second = train(model=None, adapter=first["task_id"], batch_size=10).result
    assert second["first_loss"] < first["final_loss"]
    assert (saved()["rank"], saved()["alpha"], saved()["targets"]) == (2, 4, ["up_proj", "v_proj"])
    assert (
        train(config="out/mlkit_settings.yaml", output="again", batch_size=10).result["final_loss"]
        == second["final_loss"]
    )
    assert "The adapter has --rank 2" in train(adapter="first", output="third", rank=8).error(2)["message"]


def test_an_adapter_continues_under_its_own_settings_file(train):
    train(output="first", max_steps=1)
    assert train(config="first/mlkit_settings.yaml", adapter="first").result["steps"] == 1
    assert saved()["targets"] == ["all-linear"]


def test_a_type_on_the_command_line_displaces_the_saved_type_of_the_weights(train, mlkit):
    train(max_steps=1)
    assert (
        mlkit("optimize train", config="out/mlkit_settings.yaml", dtype="bfloat16", output="b").result["weight_dtype"]
        == "bfloat16"
    )
