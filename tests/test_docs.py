"""The manual's commands run, a page at a time, on a tiny model. Those that need more are only parsed."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from clearml_ops.commands.operations import OPERATIONS as QUERIES
from lora_ops.architectures.presets import DEFAULT_MODEL
from lora_ops.commands.operations import OPERATIONS as OPTIMIZING
from mlkit_cli.clone import OPERATIONS as CLONING
from mlkit_cli.commands import OperationCommand
from mlkit_cli.doctor.operations import OPERATIONS as DOCTOR
from mlkit_cli.main import run
from mlkit_cli.serve.operations import OPERATIONS as SERVE
from session_ops.commands.operations import OPERATIONS as SESSIONS
from tests.images import save_image, save_vision_model
from tests.workspace import spawn, write_jsonl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_MORE = re.compile(
    r"\bserve\b|doctor|--resume|--nproc [2-9].*--data|train .*(\$PLAN|Qwen)|--model big|--compare-with big|SmolLM3"
    r"|export|--clearml-queue|--follow|--tool-result|banking77"
)
"""These commands need a port, an unfinished run, GPUs, an endpoint, llama.cpp, ClearML, a real model or real data."""


def blocks_in(page):
    return re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands_in(page):
    """Yield each mlkit command on a page as (variable, arguments, key).

    The variable and the key are None, unless the line is `VARIABLE=$(mlkit ARGUMENTS | jq -r .KEY)`.
    """
    command = re.compile(r"(?:(\w+)=\$\()?mlkit (.*?)(?: \| jq -r \.(\w+)\))?")
    for block in blocks_in(page):
        if block.startswith("for "):  # A loop is run by a real shell, in a test of its own.
            continue
        for line in re.split(r"\n|&&", block.replace("\\\n", " ")):
            without_comment_or_redirection = re.sub(r"\s+(#|>).*", "", line).strip()
            if found := command.fullmatch(without_comment_or_redirection):
                yield found.groups()


def flags_that_save_time(command):
    """Return the flags that keep a command's replies short, and its model in this process."""
    if command.startswith(("session generate", "session chat")):
        return ["--no-worker", "--max-tokens=4"]
    if "--reward" in command or "--teacher" in command:
        return ["--max-steps=1", "--max-tokens=2", "--group-size=2"]
    if "train " in command and "examples/quill" in command:
        return ["--max-steps=2"]
    scores_replies = "chrf" in command and "eval " in command
    if scores_replies or "predict" in command:
        return ["--max-tokens=4"]
    return []


def is_accepted(words):
    """Return whether a command line parses and validates, without running its operation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OperationCommand, "answer", lambda *_: 0)
        patch.setattr("mlkit_cli.chat.ChatCommand.answer", lambda *_: 0)
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello")))
        return run(words) == 0


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands_in(page))], ids=lambda page: page.name)
@pytest.mark.slow
def test_a_pages_commands_run(page, mlkit, train, model, data, monkeypatch):
    shutil.copy(data, "validation.jsonl")
    Path("examples").symlink_to(ROOT / "examples")
    Path("tools.json").write_text('[{"type": "function", "function": {"name": "weather"}}]')
    write_jsonl(Path("pairs.jsonl"), [{"prompt": f"Q{n}", "chosen": "Yes", "rejected": "No"} for n in range(4)])
    stand_ins = {DEFAULT_MODEL: str(model), "<0.9": "<99", "baseline+2%": "baseline+99", "chrf>=50": "chrf>=0"}
    stand_ins["HuggingFaceTB/SmolLM2-1.7B-Instruct"] = str(model)
    if page.name == "images.md":
        stand_ins["HuggingFaceTB/SmolVLM-256M-Instruct"] = str(save_vision_model(Path("vision").absolute(), "idefics3"))
        save_image("digits/images/0.png")
        for split in ("train", "test"):
            write_jsonl(Path(f"digits/{split}.jsonl"), [{"question": "Which?", "answer": "0", "image": "images/0.png"}])
    for example_id in ("4bed24f3", "3b70fc36"):
        trained = train(output=example_id, project="LLM", eval_fraction=0.2, max_steps=1)
        stand_ins[example_id] = trained.result["task_id"]
    stand_ins["47d9fe1a"] = stand_ins["$BASELINE"] = stand_ins["4bed24f3"]
    if "--output my-adapter" not in page.read_text(encoding="utf-8"):
        train(output="my-adapter", max_steps=1)

    for variable, command, key in commands_in(page):
        can_run = not NEEDS_MORE.search(command)
        for written, stand_in in stand_ins.items():
            command = command.replace(written, stand_in)
        words = shlex.split(command) + flags_that_save_time(command)
        if not can_run:
            assert is_accepted(words), command
            continue
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        outcome = mlkit(words[0], *words[1:], json=False)
        assert outcome.code == 0, (command, outcome.err)
        if variable:
            stand_ins[f"${variable}"] = json.loads(outcome.out)[key]
    if page.name == "tutorial.md":
        ask_the_tutorials_server(page)


def ask_the_tutorials_server(page):
    """Start the tutorial's server on a free port, and run its Python against that."""
    (command,) = [command for _, command, _ in commands_in(page) if command.startswith("session serve")]
    (code,) = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    with spawn(*command.replace("--port 8000", "--port 0").split()) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            variables = {}
            exec(code.replace("http://127.0.0.1:8000", url), variables)
        finally:
            server.kill()
    assert variables["reply"].model == "quill"
    assert variables["reply"].usage.completion_tokens > 0


@pytest.mark.slow
def test_the_row_of_each_format_is_read_as_that_format(mlkit, model):
    text = (ROOT / "docs/data.md").read_text(encoding="utf-8").partition("## Formats")[2].partition("###")[0]
    formats = re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE)
    rows = re.search(r"```jsonl\n(.*?)```", text, re.DOTALL)[1].splitlines()
    for name, row in zip(formats, rows, strict=True):
        Path("row.jsonl").write_text(row)
        columns = {"prompt_column": "Issue", "response_column": "Fix"} if name == "columns" else {}
        assert mlkit("optimize inspect", model=model, data="row.jsonl", **columns).result["format"] == name


def test_the_readme_and_the_tutorial_use_only_files_that_are_shipped():
    for page in (ROOT / "README.md", ROOT / "docs/tutorial.md"):
        files = re.findall(r"\S+\.(?:jsonl|csv|toml|py)\b", "".join(blocks_in(page)))
        assert files
        assert [file for file in files if not (ROOT / file).is_file()] == []


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_sweep_runs_in_a_shell(mlkit, model, data):
    (sweep,) = (block for block in blocks_in(ROOT / "docs/training.md") if block.startswith("for "))
    functions = f"""mlkit() {{ '{sys.executable}' -m mlkit_cli "$@"; }}; jq() {{ grep -o -m1 'local-[0-9a-f]*'; }}"""
    script = f"{functions}\n{sweep.replace(DEFAULT_MODEL, str(model))}"
    printed = subprocess.run(["bash", "-e", "-c", script], capture_output=True, text=True, check=True).stdout
    assert re.findall(r"lr-\S+", printed)[-3:] == ["lr-1e-3", "lr-3e-4", "lr-1e-4"]


@pytest.mark.slow
def test_the_examples_in_the_help_are_accepted():
    for operation in (*OPTIMIZING, *QUERIES, *CLONING, *SESSIONS, *SERVE, *DOCTOR):
        for example in operation.examples:
            assert is_accepted(shlex.split(f"{operation.command} {re.sub(' [<>].*', '', example)}")), example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings_that_exist(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text(encoding="utf-8")):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (file or page.name)).read_text(encoding="utf-8"), re.MULTILINE
        )
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
