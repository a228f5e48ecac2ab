"""Measures a registered endpoint for `optimize eval`. It has no loss, so only its replies are scored."""

from lora_ops.commands.endpoint_work import answers_from, describe_endpoint_work
from lora_ops.commands.eval_data import Subject
from lora_ops.commands.measuring import Measurements, warn_of_cut_replies
from lora_ops.evaluation.answer_journal import AnswerJournal
from lora_ops.evaluation.scoring import Scorer
from mlkit_core.progress import Progress
from mlkit_core.store.registry import Registered
from mlkit_core.units import counted


def measure_endpoint(subject: Subject, endpoint: Registered, scorer: Scorer, progress: Progress) -> Measurements:
    """Score the endpoint's replies. They are kept until that is done, so the same command goes on after a failure."""
    request = subject.request
    source = answers_from(endpoint, request, subject.prompts, progress)
    journal = AnswerJournal(describe_endpoint_work(endpoint, request, subject.prompts)) if request.store else None
    found = journal.read() if journal else {}
    if found:
        progress.note(f"Continuing after the {counted(len(found), 'answer')} of an interrupted run")
    for index, answer in source.answers(done=set(found)):
        found[index] = answer
        if journal:
            journal.add(index, answer)
        progress.advance(len(found), source.reply_count, unit="reply")

    answers = [found[index] for index in range(source.reply_count)]
    warn_of_cut_replies(f"{endpoint.name}'s", answers, progress)
    scores = scorer.score(subject.prompts, answers)
    if journal:
        journal.delete()
    return Measurements({}, [], scores, answers, execution={"device": endpoint.url, "quantize": None})
