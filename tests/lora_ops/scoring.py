"""Scores replies that are given as parsed texts, as `eval` scores generated ones."""

from lora_ops.chat.prompts import Prompt
from lora_ops.evaluation.generation import Answer
from lora_ops.evaluation.scoring import Scorer
from mlkit_core.progress import Progress


def scores_of(name, replies, references):
    """Score the replies. Where there are more than lists of references, consecutive ones are a prompt's samples."""
    prompts = [Prompt(None, "", [], None, list(own)) for own in references]
    answers = [Answer(reply, is_cut=False, token_ids=[], text="") for reply in replies]
    return Scorer([name], functions=None, progress=Progress()).score(prompts, answers)


def score(name, replies, references):
    return scores_of(name, replies, references).tallies[name].score()
