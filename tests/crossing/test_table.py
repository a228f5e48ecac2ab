"""The table covers what it claims to cover."""

from itertools import combinations, product

import pytest

from tests.crossing.table import (
    CASES,
    COLUMNS,
    DANGEROUS,
    REFUSED_CASES,
    can_run,
    has_values,
    refusal_code,
    why_impossible,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("first", "second"), list(combinations(COLUMNS, 2)))
def test_every_possible_pair_is_in_a_case(first, second):
    for first_value, second_value in product(COLUMNS[first], COLUMNS[second]):
        pair = {first: first_value, second: second_value}
        if not why_impossible(pair):
            cases = REFUSED_CASES if refusal_code(pair) else CASES
            assert any(has_values(case, pair) for case in cases), pair


def test_no_pair_is_hidden_in_a_case_that_cannot_run():
    assert all(can_run(case) for case in CASES)


def test_the_table_has_the_dangerous_combinations():
    for values in DANGEROUS:
        assert any(has_values(case, values) for case in CASES), values
