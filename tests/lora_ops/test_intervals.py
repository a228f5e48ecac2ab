"""Tests pass@k, and the intervals of scores from several samples and of paired differences."""

from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from lora_ops.chat.parsing import ParsedReply
from lora_ops.evaluation.intervals import Tally, pass_at_k
from tests.lora_ops.scoring import score, scores_of


@pytest.mark.parametrize("correct", range(7))
def test_pass_at_k_is_the_mean_over_all_choices_of_k_replies(correct):
    replies = [index < correct for index in range(6)]
    for k in range(1, 7):
        assert pass_at_k(6, correct, k) == pytest.approx(fmean(map(any, combinations(replies, k))))


def test_samples_give_the_mean_and_pass_at_k():
    scores = scores_of("exact_match", list(map(ParsedReply, "abbbbb")), [[ParsedReply("a")], [ParsedReply("c")]])
    assert scores.tallies["exact_match"].score().value == pytest.approx(1 / 6)
    assert scores.pass_at_k == {"exact_match": pytest.approx({"1": 1 / 6, "2": 1 / 3, "3": 1 / 2})}


@pytest.mark.parametrize("name", ["chrf", "rouge_l"])
def test_repeating_each_reply_does_not_narrow_the_interval(name):
    replies = [ParsedReply(" ".join("abcdefgh"[:length])) for length in range(1, 9)]
    references = [[ParsedReply("a b c d e f g h")]] * len(replies)
    repeated = [reply for reply in replies for _ in range(4)]
    assert score(name, repeated, references) == pytest.approx(score(name, replies, references))
    assert scores_of(name, repeated, references).pass_at_k == {}


def test_a_paired_interval_sees_a_small_difference_between_widely_varying_rows():
    generator = np.random.default_rng(0)
    first = generator.uniform(0, 10, (200, 1))
    noise = generator.normal(0.1, 0.2, (200, 1))
    difference = Tally.of_means((first + noise).tolist()).minus(Tally.of_means(first.tolist()))
    half_width = 1.96 * noise.std() / 200**0.5
    assert difference == pytest.approx((noise.mean(), noise.mean() - half_width, noise.mean() + half_width), abs=0.004)


def test_a_difference_leaves_out_the_rows_that_only_one_model_has_a_score_for():
    assert Tally.of_means([[1], [], [9]]).minus(Tally.of_means([[0], [5], []])) == (1, 1, 1)
    assert Tally.of_means([[1], []]).minus(Tally.of_means([[], [5]])) is None
