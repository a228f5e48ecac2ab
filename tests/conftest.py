import gc
import os

import pytest
import torch
from _pytest import runner
from hypothesis import HealthCheck, settings

# The models here are tiny, and the test processes already share the cores.
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False  # the gradient tests' bounds are those of float32

# bitsandbytes would have its CPU quantizer compiled, which takes longer than all the tests that use it.
os.environ["TORCHDYNAMO_DISABLE"] = "1"

pytest_plugins = ["tests.workspace", "tests.endpoints"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Each full garbage collection would otherwise walk through all that the libraries' imports made."""
    gc.freeze()


def pytest_runtest_protocol(item, nextitem):
    """Run a test as pytest does, below one huge frame. This is only for speed, and is safe to delete.

    CPython maps a new 16 KiB chunk whenever a call crosses the end of its frame stack, which can double the time of a
    call-heavy test. The huge frame makes it map one chunk that has room for the whole test.
    """
    return runner.pytest_runtest_protocol(item, nextitem)


pytest_runtest_protocol.__code__ = pytest_runtest_protocol.__code__.replace(co_stacksize=2**16)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("MLKIT_HOME", str(folder))
    return folder


@pytest.fixture(autouse=True)
def no_clearml(monkeypatch):
    """The developer's own ClearML is out of reach, unless a test configures one."""
    for name in [name for name in os.environ if name.startswith(("CLEARML_", "TRAINS_", "LLAMA_CPP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CLEARML_CONFIG_FILE", os.devnull)
