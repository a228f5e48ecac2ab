"""Scores generated replies against their references.

The scoring libraries, and the patterns for numbers and words, are imported only by the metrics that use them.
"""

import json
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from lora_ops.chat.parsing import ParsedReply
from lora_ops.chat.prompts import Prompt
from lora_ops.choices import MetricName
from lora_ops.evaluation.intervals import Tally
from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric

BLEU_ORDER = 4
"""BLEU counts runs of up to this many words."""
CORPUS_METRICS = ("bleu", "chrf")
"""These are computed from the counts of all the replies together, and are not a mean over the replies."""
GRADED_METRICS = (*CORPUS_METRICS, "rouge_l")
"""These give partial credit. The others find a reply either right or wrong."""


def reply_score(name: MetricName, reply: ParsedReply, references: Sequence[ParsedReply]) -> float:
    """Return a metric's score of one reply, from 0 to 1. So bleu and chrf are divided by 100."""
    if name == "bleu":
        from sacrebleu.metrics import BLEU

        (text,) = _spaced_for_bleu([reply], references)
        bleu = BLEU(force=True, effective_order=True).sentence_score(text, _spaced_for_bleu(references, references))
        return min(1.0, float(bleu.score) / 100)
    if name == "chrf":
        from sacrebleu.metrics import CHRF

        return float(CHRF().sentence_score(_text_for_chrf(reply), list(map(_text_for_chrf, references))).score) / 100
    if name == "rouge_l":
        return _rouge_l_of(reply, references)
    if name == "valid_json":
        return float(_is_json(reply.text))
    return float(any(_MATCHERS[name](reply, reference) for reference in references))


def compares_with_answers(names: Iterable[MetricName]) -> bool:
    """Return whether any of these metrics needs a reference."""
    return any(name != "valid_json" for name in names)


def require_references(names: Iterable[MetricName], prompts: Sequence[Prompt]) -> None:
    """Refuse data on which a metric would give a number that means nothing."""
    for name in set(names) - {"valid_json"}:
        for prompt in prompts:
            if not prompt.references:
                message = f"{prompt.row.where} has no reply, and {name} compares with one."
                hint = f"Add the reply, or name its column with {flag('--response-column')}."
                raise BadInput("no_reference", message, hint)
            if name == "last_number" and not all(map(_has_number, prompt.references)):
                message = f"{prompt.row.where}: its reply has no number for last_number to compare with."
                raise BadInput("no_reference", message, "Fix the row, or choose another metric.")
        if name == "tool_call" and not any(_expects_tool_call(prompt) for prompt in prompts):
            raise BadInput("no_reference", "No reply in the data has a tool call.", "Choose another metric.")


def metric_warnings(names: Iterable[MetricName], prompts: Sequence[Prompt]) -> list[str]:
    """Return a warning for each metric on which even perfect replies to these prompts would score nothing."""
    if "bleu" not in names or not prompts:
        return []
    from sacrebleu.metrics import BLEU

    split_words = BLEU().tokenizer
    for prompt in prompts:
        references = _spaced_for_bleu(prompt.references, prompt.references)
        if any(len(split_words(text).split()) >= BLEU_ORDER for text in references):
            return []
    return [
        f"bleu counts runs of {BLEU_ORDER} words, and no reference is that long, so even perfect replies score 0. "
        "Use chrf or exact_match for short replies."
    ]


def as_text(reply: ParsedReply) -> str:
    """Return a reply's text and its tool calls. Without the calls, all replies that only call tools would be equal."""
    calls = (json.dumps(call._asdict(), ensure_ascii=False, sort_keys=True) for call in reply.calls)
    return "\n".join([reply.text.strip(), *calls]).strip()


def _expects_tool_call(prompt: Prompt) -> bool:
    return any(reference.calls for reference in prompt.references)


def _has_number(reply: ParsedReply) -> bool:
    from lora_ops.evaluation.numbers import last_number

    return last_number(reply.text) is not None


def _same_last_number(reply: ParsedReply, reference: ParsedReply) -> bool:
    from lora_ops.evaluation.numbers import last_number

    given = last_number(reply.text)
    expected = last_number(reference.text)
    return given is not None and expected is not None and given.equals(expected)


def _same_text(reply: ParsedReply, reference: ParsedReply) -> bool:
    return unicodedata.normalize("NFC", as_text(reply)) == unicodedata.normalize("NFC", as_text(reference))


def _same_calls(reply: ParsedReply, reference: ParsedReply) -> bool:
    """Return whether two replies make the same tool calls, in any order."""

    if reply.has_broken_call != reference.has_broken_call:
        return False
    return _sorted_calls(reply) == _sorted_calls(reference)


def _sorted_calls(reply: ParsedReply) -> list[str]:
    return sorted(json.dumps(_canonical(call), sort_keys=True) for call in reply.calls)


def _canonical(value: Any) -> Any:
    """Return a JSON value with 1.0 written as 1, and with its texts in Unicode's composed form."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {_canonical(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return value


_MATCHERS: dict[str, Callable[[ParsedReply, ParsedReply], bool]] = {
    "exact_match": _same_text,
    "last_number": _same_last_number,
    "tool_call": _same_calls,
}


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # `int` raises for NaN and Infinity, which are not JSON.
    except (ValueError, RecursionError):
        return False
    return True


def corpus_tally(
    name: MetricName, replies: Sequence[ParsedReply], references: Sequence[Sequence[ParsedReply]], samples: int
) -> Tally:
    """Return the n-gram counts for bleu or chrf. Each prompt has `samples` consecutive replies.

    sacrebleu's own bootstrap holds every resample at once, and fails on chrF with NumPy 2. So the counts are taken
    through two private methods of its metric.
    """
    from sacrebleu.metrics import BLEU, CHRF

    metric: Metric
    if name == "bleu":
        metric = BLEU(force=True)
        texts = [_spaced_for_bleu([reply], own)[0] for reply, own in zip(replies, references, strict=True)]
        reference_texts = [_spaced_for_bleu(own, own) for own in references]
    else:
        metric = CHRF()
        texts = list(map(_text_for_chrf, replies))
        reference_texts = [list(map(_text_for_chrf, own)) for own in references]
    # The library takes one list with every reply's first reference, another with the second ones, and so on.
    by_reply = np.array(metric._extract_corpus_statistics(texts, list(zip_longest(*reference_texts))))

    def corpus_score(totals: np.ndarray) -> float:
        return min(100.0, float(metric._compute_score_from_stats(totals.tolist()).score))

    return Tally(by_reply.reshape(-1, samples, by_reply.shape[1]).sum(axis=1), corpus_score)


def _spaced_for_bleu(replies: Sequence[ParsedReply], references: Sequence[ParsedReply]) -> list[str]:
    """Return the replies' texts, spaced so that BLEU counts words or characters, as their references call for."""
    from lora_ops.evaluation.words import is_written_without_spaces, spaced_for_bleu

    by_character = is_written_without_spaces([as_text(reference) for reference in references])
    return [spaced_for_bleu(as_text(reply), by_character) for reply in replies]


def _text_for_chrf(reply: ParsedReply) -> str:
    from lora_ops.evaluation.words import visible_text

    return visible_text(as_text(reply))


def _rouge_l_of(reply: ParsedReply, references: Sequence[ParsedReply]) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    from lora_ops.evaluation.words import rouge_words

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=rouge_words))
    best_scores = scorer.score_multi([as_text(reference) for reference in references], as_text(reply))
    return float(best_scores["rougeL"].fmeasure)
