"""Scores a model's answers by mlkit's metrics and by users' functions, with one or several answers to each prompt."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from types import SimpleNamespace

from lora_ops.chat.parsing import ParsedReply
from lora_ops.chat.prompts import Prompt
from lora_ops.choices import MetricName
from lora_ops.data.rows import Row
from lora_ops.evaluation.function_names import FunctionName, function_of, metrics_in, short_name
from lora_ops.evaluation.generation import Answer
from lora_ops.evaluation.intervals import Tally, pass_at_k, reported_ks
from lora_ops.evaluation.metrics import CORPUS_METRICS, GRADED_METRICS, corpus_tally, reply_score
from lora_ops.evaluation.user_functions import GeneratedReply, UserFunctions
from mlkit_core.errors import Failed
from mlkit_core.progress import Progress

REPLIES_PER_CALL = 32


@dataclass
class ScoredReply:
    """Holds an answer as it counts for one row. Rows with the same prompt have the same answers."""

    prompt_index: int
    prompt: Prompt
    """Its `row` is the row that this counts for, and its references are those of all the rows with the prompt."""
    reference: ParsedReply | None
    """This is the row's own reply."""
    sample: int
    answer: Answer
    scores: dict[str, float | None] = field(default_factory=dict)
    """These are on the scale of the whole score. A function gives None for a reply that it does not score."""
    extras: dict[str, str] = field(default_factory=dict)
    """A function has passed these to `log_extra`."""

    @property
    def row(self) -> Row:
        return self.prompt.row


@dataclass
class Scores:
    """Holds all that the scores say about one model's answers, under each score's short name."""

    replies: list[ScoredReply]
    tallies: dict[str, Tally] = field(default_factory=dict)
    pass_at_k: dict[str, dict[str, float]] = field(default_factory=dict)
    """With several samples, a score that is always 0 or 1 has this for 1, 2, 4 and so on, and for their number."""


@dataclass(frozen=True)
class Scorer:
    names: Sequence[str]
    """Each is a metric, or FILE.py:FUNCTION."""
    functions: UserFunctions
    progress: Progress

    def score(self, prompts: Sequence[Prompt], answers: Sequence[Answer], step: int = 0) -> Scores:
        """Score the answers, which are in the order of their prompts, with the same number for each."""
        samples = len(answers) // max(1, len(prompts))
        scores = Scores(
            replies=[
                ScoredReply(
                    prompt_index=index,
                    prompt=replace(original, references=prompt.references),
                    reference=next(iter(original.references), None),
                    sample=sample,
                    answer=answers[index * samples + sample],
                )
                for index, prompt in enumerate(prompts)
                for original in prompt.originals
                for sample in range(samples)
            ]
        )
        for score in self.names:
            name = short_name(score)
            metric = next(iter(metrics_in([score])), None)
            if function := function_of(score):
                self._call(function, scores.replies, step)
            elif metric:
                _apply_metric(metric, scores.replies)

            values_by_prompt = _values_by_prompt(name, scores.replies, len(prompts))
            is_binary = metric not in GRADED_METRICS and all(
                value in (0, 1) for values in values_by_prompt for value in values
            )
            if metric in CORPUS_METRICS:
                references = [prompt.references for prompt in prompts for _ in range(samples)]
                scores.tallies[name] = corpus_tally(metric, [each.reply for each in answers], references, samples)
            else:
                is_one_verdict = is_binary and samples == 1 and all(len(set(each)) < 2 for each in values_by_prompt)
                scores.tallies[name] = Tally.of_means(values_by_prompt, is_binary=is_one_verdict)
            if is_binary and samples > 1:
                scores.pass_at_k[name] = _pass_at_each_k(name, scores.replies, samples)
        return scores

    def _call(self, function: FunctionName, replies: Sequence[ScoredReply], step: int) -> None:
        """Give each reply the function's value."""
        state = SimpleNamespace(global_step=step, max_steps=None, epoch=None)
        for start in range(0, len(replies), REPLIES_PER_CALL):
            part = replies[start : start + REPLIES_PER_CALL]
            generated = [
                GeneratedReply(each.prompt, each.answer.token_ids, each.answer.text, each.answer.reply) for each in part
            ]
            output = self.functions.call(function, generated, state)
            for reply, value in zip(part, output.values, strict=True):
                reply.scores[function.name] = value
            for column, texts in output.extras.items():
                for reply, text in zip(part, texts, strict=False):
                    reply.extras[column] = text
            if output.metrics and start == 0:
                self.progress.warn(f"What {function.name} passes to log_metric is recorded only for a reward.")

        unscored = sum(reply.scores[function.name] is None for reply in replies)
        if unscored == len(replies):
            message = f"The function {function.without_folder} returned None for every reply."
            raise Failed("function_failed", message, "Mend the function, or use rows that it can score.")
        if unscored:
            self.progress.warn(
                f"{function.name} returned None for {unscored:,} of {len(replies):,} replies, "
                "so its score is the mean of the others."
            )


def _apply_metric(metric: MetricName, replies: Sequence[ScoredReply]) -> None:
    scale = 100 if metric in CORPUS_METRICS else 1
    for reply in replies:
        reply.scores[metric] = scale * reply_score(metric, reply.answer.reply, reply.prompt.references)


def _values_by_prompt(name: str, replies: Sequence[ScoredReply], prompt_count: int) -> list[list[float]]:
    values: list[list[float]] = [[] for _ in range(prompt_count)]
    for reply in replies:
        if (value := reply.scores[name]) is not None:
            values[reply.prompt_index].append(value)
    return values


def _pass_at_each_k(name: str, replies: Sequence[ScoredReply], samples: int) -> dict[str, float]:
    """Return the mean pass@k over the prompts. A row counts only if all its replies have a score."""
    correct_by_prompt = defaultdict(list)
    for start in range(0, len(replies), samples):
        of_one_row = [reply.scores[name] for reply in replies[start : start + samples]]
        if None not in of_one_row:
            correct_by_prompt[replies[start].prompt_index].append(of_one_row.count(1))
    if not correct_by_prompt:
        return {}
    return {
        str(k): fmean(fmean(pass_at_k(samples, correct, k) for correct in rows) for rows in correct_by_prompt.values())
        for k in reported_ks(samples)
    }
