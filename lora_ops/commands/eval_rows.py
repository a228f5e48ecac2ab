"""Sets an evaluation out row by row: as the lines of `eval --output`, and as the worst rows of its report."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

from lora_ops.chat.parsing import ParsedReply
from lora_ops.commands.results import WorstRow
from lora_ops.data.examples import row_place
from lora_ops.data.message_images import text_of
from lora_ops.data.pairs import Continuation
from lora_ops.data.rows import Row
from lora_ops.evaluation.metrics import as_text
from lora_ops.evaluation.predictions import Line
from mlkit_core.text import shortened

if TYPE_CHECKING:
    from lora_ops.commands.measuring import Measurements
    from lora_ops.evaluation.scoring import ScoredReply

WORST_ROWS = 5
SHOWN_CHARACTERS = 300


def row_lines(rows: Sequence[Row], measured: "Measurements") -> Iterator[Line]:
    """Yield a line for each generated reply of each row, and one for a row that has only a loss."""
    losses_by_row = defaultdict(list)
    for loss in measured.row_losses:
        losses_by_row[row_place(loss.place)].append(loss)
    replies_by_row = defaultdict(list)
    for reply in measured.scores.replies:
        replies_by_row[reply.row.place].append(reply)

    for row in {row.place: row for row in rows}.values():
        identity: Line = {"row": row.place} if row.id is None else {"row": row.place, "id": row.id}
        if row.images:
            identity["images"] = [image.source.path for image in row.images]
        losses = losses_by_row[row.place]
        if replies := replies_by_row[row.place]:
            yield from (
                identity | {"loss": losses[0].value if losses else None} | _reply_fields(each) for each in replies
            )
            continue
        prompt, reference = _last_exchange(row) if losses else ("", "")
        for loss in losses:  # A text that was split has a loss for each part. Only the first begins as the text does.
            texts = {"prompt": prompt, "reference": reference if loss is losses[0] else None}
            yield identity | {"row": loss.place, "loss": loss.value} | texts | {"scores": {}}


def with_baseline(lines: Sequence[Line], rows: Sequence[Row], baseline: "Measurements") -> list[Line]:
    """Return the lines, each with the loss, the reply and the scores of the model that was compared."""
    kept_keys = ("loss", "reply", "finish_reason", "scores", "extras")
    others_by_row: dict[str, deque[Line]] = defaultdict(deque)
    for other in row_lines(rows, baseline):
        others_by_row[other["row"]].append({key: other[key] for key in kept_keys if key in other})
    # An endpoint has no line for a row that has only a loss.
    return [line | {"baseline": others.popleft() if (others := others_by_row[line["row"]]) else None} for line in lines]


def worst_rows(lines: Sequence[Line], deciding_score: str | None) -> list[WorstRow]:
    """Return the rows with the lowest score, and among equal ones or without a score those with the highest loss."""
    by_row = defaultdict(list)
    for line in lines:
        by_row[line["row"]].append(line)

    def score_of(line: Line) -> float:
        score = line["scores"].get(deciding_score)
        return math.inf if score is None else float(score)

    def rank(own_lines: list[Line]) -> tuple[float, float]:
        scores = [score for score in map(score_of, own_lines) if score != math.inf]
        return fmean(scores) if scores else math.inf, -(own_lines[0]["loss"] or 0)

    worst_lines = [min(own, key=score_of) for own in heapq.nsmallest(WORST_ROWS, by_row.values(), key=rank)]
    return [
        WorstRow(
            row=line["row"],
            loss=line["loss"],
            scores=line["scores"],
            prompt=shortened(line["prompt"], SHOWN_CHARACTERS),
            reference=shortened(line["reference"], SHOWN_CHARACTERS) if line["reference"] else None,
            images=line.get("images", []),
            reply=shortened(line["reply"], SHOWN_CHARACTERS) if "reply" in line else None,
        )
        for line in worst_lines
    ]


def _reply_fields(scored: "ScoredReply") -> Line:
    reply = scored.answer.reply
    fields: Line = {
        "prompt": scored.prompt.text,
        "reference": as_text(scored.reference) if scored.reference else None,
        "references": list(map(as_text, scored.prompt.references)),
        "sample": scored.sample,
        "reply": as_text(reply),
        "finish_reason": scored.answer.finish_reason,
        "scores": scored.scores,
    }
    if reply.reasoning:
        fields["reasoning"] = reply.reasoning
    if scored.extras:
        fields["extras"] = scored.extras
    return fields


def _last_exchange(row: Row) -> tuple[str, str]:
    """Return a row's last reply that has a loss, after the message before it. A plain text is all reply."""
    if isinstance(row.content, str):
        return "", row.content
    if isinstance(row.content, Continuation):
        return row.content.prompt, row.content.replies[0]
    chat = row.chats[0]
    index = max((index for index, is_learned in enumerate(chat.learned) if is_learned), default=0)
    prompt = text_of(chat.messages[index - 1]) if index else ""
    return prompt, as_text(ParsedReply.from_message(chat.messages[index]))
