"""Scores of generated replies against their references, each with a 95% confidence interval."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from lora_ops.choices import MetricName
from lora_ops.data.parsing import Reply
from lora_ops.data.prompts import Prompt
from mlkit_core.errors import BadInput

Z_95, RESAMPLES = 1.959964, 1000
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""Thai, Japanese and Chinese are written without spaces, so each character counts as a word."""


class Score(NamedTuple):
    value: float
    low: float
    high: float


def score(name: MetricName, replies: Sequence[Reply], references: Sequence[Sequence[Reply]]) -> Score:
    if name in ("bleu", "chrf"):
        return _by_sacrebleu(name, replies, references)
    if name == "rouge_l":
        return _rouge_l(replies, references)
    pairs = zip(replies, references, strict=True)
    if name == "valid_json":
        return _share([_is_json(reply.text) for reply in replies])
    key = _KEYS[name]
    return _share([key(reply) in map(key, own) for reply, own in pairs])


def require_references(names: Iterable[MetricName], prompts: Sequence[Prompt]) -> None:
    """Refuse data on which a metric would give a number that means nothing."""
    for name in set(names) - {"valid_json"}:
        for prompt in prompts:
            if not prompt.references:
                message = f"{prompt.row.where} has no reply, and {name} compares with one."
                raise BadInput("no_reference", message, "Add the reply, or name its column with --response-column.")
            if name == "last_number" and any(_last_number(each) is None for each in prompt.references):
                message = f"{prompt.row.where}: its reply has no number for last_number to compare with."
                raise BadInput("no_reference", message, "Fix the row, or choose another metric.")
        if name == "tool_call" and not any(each.calls for prompt in prompts for each in prompt.references):
            raise BadInput("no_reference", "No reply in the data has a tool call.", "Choose another metric.")


def as_text(reply: Reply) -> str:
    """With its calls, or any two replies that only call tools would be alike."""
    calls = (json.dumps(call._asdict(), ensure_ascii=False, sort_keys=True) for call in reply.calls)
    return "\n".join([reply.text.strip(), *calls]).strip()


def _last_number(reply: Reply) -> Decimal | None:
    numbers = _NUMBER.findall(reply.text.replace("\u2212", "-"))
    return Decimal(re.sub("[$,]", "", numbers[-1])) if numbers else None


def _calls(reply: Reply) -> object:
    """In any order, and with 1.0 equal to 1."""
    spelled = (json.dumps(call, sort_keys=True) for call in reply.calls)
    return reply.has_broken_call, sorted(json.dumps(json.loads(each, parse_int=float)) for each in spelled)


_KEYS: dict[str, Callable[[Reply], object]] = {"exact_match": as_text, "last_number": _last_number, "tool_call": _calls}


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True


def _share(hits: list[bool]) -> Score:
    """With Wilson's interval, which is still wide where few rows all agree."""
    count, share = len(hits), sum(hits) / len(hits)
    weight = Z_95**2 / count
    centre = (share + weight / 2) / (1 + weight)
    reach = Z_95 * math.sqrt(share * (1 - share) / count + weight / (4 * count)) / (1 + weight)
    return Score(share, max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach)))


def _by_sacrebleu(name: str, replies: Sequence[Reply], references: Sequence[Sequence[Reply]]) -> Score:
    from sacrebleu.metrics import BLEU, CHRF

    streams = list(zip_longest(*([as_text(each) for each in own] for own in references)))
    text = "".join(streams[0])
    is_unspaced = 4 * len(re.findall(f"[{_UNSPACED}]", text)) > len(text)
    metric = BLEU(tokenize="char" if is_unspaced else "13a", force=True) if name == "bleu" else CHRF()
    # The library's own bootstrap holds every resample at once, and fails on chrF with NumPy 2.
    counts = np.array(metric._extract_corpus_statistics(list(map(as_text, replies)), streams))
    return _bootstrapped(counts, lambda rows: min(100.0, metric._compute_score_from_stats(rows.sum(0).tolist()).score))


def _rouge_l(replies: Sequence[Reply], references: Sequence[Sequence[Reply]]) -> Score:
    from rouge_score.rouge_scorer import RougeScorer

    # The library's own tokenizer drops every letter outside a to z. On English text this one gives the same words.
    words = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0980-\u0dff])+")
    scorer: Any = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: words.findall(text.lower())))
    pairs = zip(replies, references, strict=True)
    values = np.array([scorer.score_multi(map(as_text, own), as_text(each))["rougeL"].fmeasure for each, own in pairs])
    return _bootstrapped(values, np.mean)


def _bootstrapped(rows: np.ndarray, statistic: Callable[[np.ndarray], Any]) -> Score:
    generator = np.random.default_rng(0)
    resampled = [statistic(generator.choice(rows, len(rows))) for _ in range(RESAMPLES)]
    return Score(float(statistic(rows)), *map(float, np.percentile(resampled, (2.5, 97.5))))
