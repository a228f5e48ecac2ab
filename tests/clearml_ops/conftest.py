import math
from contextlib import ExitStack, suppress

import pytest

from clearml_ops.server.client import Client
from mlkit_core.store.recorder import recording
from mlkit_core.store.runs import complete_run
from tests.clearml_ops.servers import LIVE, Replay, serving
from tests.clearml_ops.team_server import TeamServer

PROJECT = "LLM/finetune/lora"


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda answer: stack.enter_context(serving(answer))


@pytest.fixture
def clearml(serve, monkeypatch):
    """Configures ClearML as a server that gives the test's answers."""

    def configure(answer):
        server = serve(answer)
        settings = {"API_HOST": server.url, "FILES_HOST": server.url, "API_ACCESS_KEY": "key", "API_SECRET_KEY": "hush"}
        for name, value in settings.items():
            monkeypatch.setenv(f"CLEARML_{name}", value)
        return server

    return configure


@pytest.fixture
def team(clearml, monkeypatch):
    monkeypatch.setattr(Client.call.retry, "sleep", lambda seconds: None)
    clearml(server := TeamServer())
    return server


@pytest.fixture
def live(monkeypatch):
    if not LIVE:
        pytest.skip("needs CLEARML_* to name a seeded server on loopback")
    for name, value in LIVE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def local(tmp_path):
    """The local store, holding what the seeded server holds of the same things."""

    def run(number, name, project=PROJECT, tags=(), parameters=None, **series):
        output = tmp_path / "runs" / str(number)
        options = {
            "name": name,
            "project": project,
            "tags": tags,
            "output": str(output),
            "parameters": parameters or {},
        }
        with suppress(RuntimeError), recording(f"local-{number}bc00000000{number}", **options) as recorder:
            for variant, points in series.items():
                for step, value in points.items():
                    recorder.report(step, {("loss", variant): value})
            if name == "chatty":
                recorder.log("\n".join(f"line {line}" for line in range(12_000)))
            if "oom" in name:
                raise RuntimeError("CUDA out of memory")
            if name == "lora-r16":
                output.mkdir(parents=True)
                (output / "adapter_config.json").write_text('{"r": 16}')
            complete_run(recorder.id, {})

    arguments = {"lr": 1e-3, "epochs": 3, "bf16": True, "resume": None, "run_id": "007"}
    train, val = {step: round(2 - step * 0.015, 6) for step in range(100)}, {0: 2.1, 25: 1.2, 50: 0.8, 75: 0.9, 99: 1.0}
    run(1, "lora-r16", tags=["lora", "baseline"], parameters=arguments, train=train, val=val)
    run(
        2,
        "lora-r64-oom",
        tags=["lora"],
        parameters=arguments | {"lr": 0.1},
        train=dict(enumerate([2, 4, 80, math.nan])),
    )
    run(3, "lr=1e-3 (v2) [best]+", tags=["lora", "best", "-dash"], val=dict(enumerate([1.9, 0.7, 0.4])))
    run(4, "微调 résumé 🚀")
    run(5, "chatty")
    run(6, "probe", project=f"{PROJECT}-v2")


@pytest.fixture(scope="session")
def replay():
    return Replay()


@pytest.fixture
def recorded(clearml, replay):
    return clearml(replay)


@pytest.fixture(params=["local", "recorded", "live"])
def source(request):
    request.getfixturevalue(request.param)
    return "local" if request.param == "local" else "clearml"


@pytest.fixture(params=["recorded", "live"])
def server(request):
    request.getfixturevalue(request.param)


@pytest.fixture
def task(mlkit):
    """The id of the seeded task with the given name."""
    return lambda name: mlkit("tasks list", project=PROJECT, name=name).result["items"][0]["id"]
