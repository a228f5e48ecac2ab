"""Chooses the prompts whose replies a set of metrics will score."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from lora_ops.chat.dataset import DataConfig, TokenizedDataset
from lora_ops.chat.prompts import Prompt, prompts_to_score
from lora_ops.choices import MetricName
from lora_ops.data.rows import Row
from lora_ops.evaluation.metrics import require_references
from mlkit_core.errors import BadInput

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def prompts_for_metrics(
    names: Sequence[MetricName],
    dataset: TokenizedDataset,
    rows: Sequence[Row],
    config: DataConfig,
    tokenizer: "PreTrainedTokenizerBase | None",
) -> list[Prompt]:
    """Return a prompt for each reply in `rows` that the metrics can score. An endpoint has no tokenizer."""
    return scorable_prompts(names, dataset, config, partial(prompts_to_score, dataset, rows, config, tokenizer))


def scorable_prompts(
    names: Sequence[MetricName],
    dataset: TokenizedDataset,
    config: DataConfig,
    find_prompts: Callable[[Callable[[Prompt], bool]], list[Prompt]],
) -> list[Prompt]:
    """Return the prompts that `find_prompts` gives, which is told which of them to keep.

    A row that a metric cannot score is an error, unless --skip-invalid skips it.
    """
    refusals: list[BadInput] = []

    def is_scorable(prompt: Prompt) -> bool:
        if not config.skip_invalid:
            return True
        # The tool_call metric needs a reference in every row, but a tool call in only one row of the data. So a row
        # that has a reference is not checked against it.
        names_for_row = list(names)
        if prompt.references:
            names_for_row = [name for name in names if name != "tool_call"]
        try:
            require_references(names_for_row, [prompt])
        except BadInput as refusal:
            refusals.append(refusal)
            dataset.notes.remark(prompt.row.place, "not scored, for lack of a reply that the metrics can compare with")
            return False
        return True

    try:
        prompts = find_prompts(is_scorable)
    except BadInput as error:
        if error.code == "no_data" and refusals:  # No row is left, and the first refusal says why.
            raise refusals[0] from None
        raise
    require_references(names, prompts)
    return prompts
