"""Where features cross, every command gives what plain transformers and PEFT give. `table.py` has the cases."""

import pytest

from tests.crossing.stages import ONE_STEP, STAGES, Run
from tests.crossing.table import CASES, QUICK_CASES, REFUSED_CASES, Case, refusal_code

pytestmark = pytest.mark.slow


def as_parameter(case: Case):
    """Return a case as a test's parameter, which is exhaustive unless the case is a quick one."""
    is_exhaustive = case in CASES and case not in QUICK_CASES
    marks = [pytest.mark.exhaustive] if is_exhaustive else []
    return pytest.param(case, marks=marks, id="-".join(case.values()).replace(" ", "_"))


@pytest.mark.parametrize("case", [as_parameter(case) for case in CASES])
def test_every_command_agrees_with_transformers_and_peft(case, mlkit, monkeypatch):
    run = Run(case, mlkit, monkeypatch)
    for stage in STAGES:
        stage(run)


@pytest.mark.parametrize("case", [as_parameter(case) for case in REFUSED_CASES])
def test_plan_and_train_refuse_a_pair_that_is_not_offered(case, mlkit, monkeypatch):
    run = Run(case, mlkit, monkeypatch)
    options = run.new_adapter_options()
    assert run.optimize("plan", **options).error(2)["code"] == refusal_code(case)
    assert run.optimize("train", output="out", **options, **ONE_STEP).error(2)["code"] == refusal_code(case)
