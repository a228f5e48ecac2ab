import pytest


@pytest.fixture
def create(mlkit, model):
    def call(**options):
        return mlkit("session create", **options if "adapter" in options else {"model": model} | options).result[
            "session_id"
        ]

    return call


@pytest.fixture
def say(mlkit):
    """In this process, which holds its models from test to test as a worker would."""
    return lambda session, prompt, **options: mlkit(
        "session generate", session, prompt, **{"max_tokens": 12, "no_worker": True} | options
    )
