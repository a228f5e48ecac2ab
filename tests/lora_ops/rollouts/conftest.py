"""Fixtures for runs that train on their own replies."""

import pytest

from tests.rollouts import SMALL, save_model_that_stops, write_prompts, write_rewards


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return save_model_that_stops(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def sample_and_train(mlkit, policy):
    """Return a function that trains on six prompts, in a folder that also has rewards.py."""
    write_prompts()
    write_rewards()
    defaults = {"model": policy, "data": "prompts.jsonl", "output": "out", "lr": 0.01, "dtype": "float32", **SMALL}

    def run(*flags, **options):
        given = {name: value for name, value in (defaults | options).items() if value is not None}
        return mlkit("optimize train", *flags, **given)

    return run


@pytest.fixture
def series(mlkit):
    """Return a function that gives the last value of each of a run's series."""

    def last_values(result):
        metrics = mlkit("tasks metrics", result["task_id"]).result["metrics"]
        return {f"{each['metric']}/{each['variant']}": each["last_value"] for each in metrics}

    return last_values
