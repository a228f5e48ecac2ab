"""Measures a registered endpoint for `optimize eval`. It has no loss, so only its replies are scored."""

from typing import Self

from lora_ops.commands.endpoint_work import answers_from, describe_endpoint_work
from lora_ops.commands.eval_data import Subject
from lora_ops.commands.measuring import Measurements, warn_of_cut_replies
from lora_ops.evaluation.answer_journal import AnswerJournal
from lora_ops.evaluation.scoring import Scorer
from mlkit_core.progress import Progress
from mlkit_core.store.registry import Registered


class EndpointMeasurer:
    """Scores an endpoint's replies. They are kept unless its block ends well, so that the same command can go on."""

    def __init__(self, subject: Subject, endpoint: Registered, scorer: Scorer, progress: Progress) -> None:
        request = subject.request
        self._endpoint = endpoint
        self._source = answers_from(endpoint, request, subject.prompts, progress)
        work = describe_endpoint_work(endpoint, request, subject.prompts)
        self._journal = AnswerJournal(work) if request.store else None
        self._scorer = scorer
        self._progress = progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._journal and not failure:
            self._journal.path.unlink(missing_ok=True)

    def measure(self) -> Measurements:
        source = self._source
        journal = self._journal
        found = journal.read() if journal else {}
        if journal and found:
            self._progress.warn(
                f"{len(found):,} of {self._endpoint.name}'s replies come from an earlier evaluation that did not "
                f"finish. If its model has changed since, run this again. The replies are then asked for anew."
            )
        for index, answer in source.answers(done=set(found)):
            found[index] = answer
            if journal:
                journal.add(index, answer)
            self._progress.advance(len(found), source.reply_count, unit="reply")

        answers = [found[index] for index in range(source.reply_count)]
        warn_of_cut_replies(f"{self._endpoint.name}'s", answers, self._progress)
        scores = self._scorer.score(source.prompts, answers)
        return Measurements({}, [], scores, answers, execution={"device": self._endpoint.url, "quantize": None})
