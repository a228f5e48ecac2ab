"""Loads data files as a dataset, in two stages: reading the rows, and tokenizing them."""

import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lora_ops.chat.dataset import DataConfig, TokenizedDataset
from lora_ops.chat.images import ImageReader
from lora_ops.chat.template import features_of
from lora_ops.chat.tokenizing import Tokenizing
from lora_ops.choices import ObjectiveChoice
from lora_ops.data.folders import data_files, folders_with_images
from lora_ops.data.format_finder import FormatFinder
from lora_ops.data.limits import DEFAULT_MAX_LENGTH
from lora_ops.data.messages import one_turn
from lora_ops.data.notes import Notes
from lora_ops.data.pairs import Continuation, Pair
from lora_ops.data.records import InvalidRow
from lora_ops.data.rows import Row, RowReader, content_of
from lora_ops.data.sources import as_list, display_name
from lora_ops.objectives import DEFAULT_OBJECTIVES, objective_class, samples_replies
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MANY_IMAGES = 200
"""Decoding this many images takes long enough to show its progress."""


def load_dataset(
    located: str | Sequence[str], config: DataConfig, tokenizer: "PreTrainedTokenizerBase", progress: Progress
) -> TokenizedDataset:
    """Read and tokenize the sources that `sources.locate` returned."""
    return tokenize_dataset(read_dataset(located, config, progress), config, tokenizer)


def read_dataset(located: str | Sequence[str], config: DataConfig, progress: Progress) -> TokenizedDataset:
    """Return a dataset that has the sources' rows, and no examples yet."""
    sources = as_list(located)
    notes = Notes(" + ".join(map(display_name, sources)), config.skip_invalid, progress)
    dataset = TokenizedDataset(max_length=_max_length(config.max_length, config.max_positions), notes=notes)
    reader = row_reader(config, notes)
    rows = list(reader.read(data_files(sources, notes.warn, progress)))
    dataset.container = "+".join(dict.fromkeys(reader.containers))
    dataset.format = "+".join(reader.formats)
    dataset.is_plain = "preference" not in reader.formats

    if config.max_rows and len(rows) > config.max_rows:
        progress.note(f"Using a sample of {config.max_rows:,} of the {len(rows):,} rows")
        rows = _sample(rows, config.max_rows, config.seed)
    if config.system:
        rows = [_with_system_prompt(row, config.system, notes) for row in rows]
    dataset.rows = rows
    _read_images(dataset, config, progress)
    if not dataset.image_sources:
        for folder in folders_with_images(sources):
            notes.warn(f"{display_name(folder)}: its images were left out, because no row names one.")
    return dataset


def _read_images(dataset: TokenizedDataset, config: DataConfig, progress: Progress) -> None:
    """Decode the images of the dataset's rows. A row with one that is missing or broken is invalid."""
    dataset.image_sources = {source for row in dataset.rows for source in row.images}
    if not dataset.image_sources:
        return

    def on_image(done: int, total: int) -> None:
        progress.check_stop()
        if total >= MANY_IMAGES:
            progress.advance(done, total, unit="file")

    reader = ImageReader(config.image_layouts, config.image_size)
    reader.read_all((chat for row in dataset.rows for chat in row.chats), on_image)
    rows = []
    for row in dataset.rows:
        try:
            chats = list(map(reader.with_images, row.chats))
        except InvalidRow as problem:
            dataset.notes.report_invalid(row.where, row.place, str(problem), [])
        else:
            rows.append(row._replace(content=content_of(chats)) if row.images else row)
        if not row.images:
            dataset.notes.remark(row.place, "without an image, among rows that have one")
    dataset.rows = rows
    dataset.images = reader.images


def tokenize_dataset(
    dataset: TokenizedDataset, config: DataConfig, tokenizer: "PreTrainedTokenizerBase"
) -> TokenizedDataset:
    """Add the examples to a dataset, and return it. The tokenizer is left with the chat template that was used."""
    _fit_rows_to_objective(dataset, config.objective)
    Tokenizing(dataset, config, tokenizer).run()
    return dataset


def row_reader(config: DataConfig, notes: Notes) -> RowReader:
    is_for_sampling = samples_replies(config.objective)
    finder = FormatFinder(
        config.prompt_column,
        config.response_column,
        config.trained_columns,
        config.prompts_suffice or is_for_sampling,
        reads_rejected=_takes_pairs(config.objective) and not config.earlier_rules,
        is_for_sampling=is_for_sampling,
        needs_answers=config.needs_answers,
    )
    return RowReader(finder, config.encoding, notes, config.earlier_rules, config.kept_columns)


def _sample(rows: list[Row], count: int, seed: int) -> list[Row]:
    """Return a random sample of the rows, in their order."""
    # Of the generator's methods, only random() is promised to give the same stream in every version of Python.
    generator = random.Random(seed)
    shuffled = sorted(range(len(rows)), key=lambda _: generator.random())
    return [rows[index] for index in sorted(shuffled[:count])]


def _with_system_prompt(row: Row, system: str, notes: Notes) -> Row:
    if not row.chats:
        notes.warn(f"Plain text has no system prompt, so {flag('--system')} was not used for it.")
        return row
    if "system" in features_of(row.chats[0]):
        notes.remark(row.place, f"with a system prompt of their own, which {flag('--system')} does not replace")
        return row
    chats = [one_turn("system", system) + chat for chat in row.chats]
    return row._replace(content=content_of(chats))


def _takes_pairs(objective: ObjectiveChoice) -> bool:
    return objective == "auto" or objective_class(objective).data_kind == "pairs"


def _fit_rows_to_objective(dataset: TokenizedDataset, objective: ObjectiveChoice) -> None:
    """Drop the rejected replies if the objective cannot use them, and refuse single replies if it needs pairs."""
    has_pairs = any(row.is_pair for row in dataset.rows)
    if not _takes_pairs(objective):
        if has_pairs:
            notes = dataset.notes
            notes.warn(f"{notes.name}: the objective is {objective}, so only the chosen replies are used.")
            dataset.rows = list(map(_without_rejected, dataset.rows))
        dataset.has_pairs = False
        return

    needs_pairs = has_pairs or objective != "auto"
    single = next((row for row in dataset.rows if not row.is_pair), None)
    if single and needs_pairs:
        why = "other rows of the data are pairs" if objective == "auto" else f"{objective} needs those"
        hint = f"Give rows with chosen and rejected, or use {flag('--objective', DEFAULT_OBJECTIVES['replies'])}."
        raise BadInput("unknown_format", f"{single.where} is not a preference pair, but {why}.", hint)
    dataset.has_pairs = has_pairs


def _without_rejected(row: Row) -> Row:
    if isinstance(row.content, Pair):
        return row._replace(content=row.content.chosen)
    if isinstance(row.content, Continuation):
        return row._replace(content=row.content._replace(replies=row.content.replies[:1]))
    return row


def _max_length(wanted: int | None, model_limit: int | None) -> int:
    if wanted and model_limit and wanted > model_limit:
        message = f"{flag('--max-length')} is {wanted:,}, and the model takes at most {model_limit:,} tokens."
        raise BadInput("invalid_argument", message, f"Use {flag('--max-length', model_limit)} or less.")
    return wanted or min(DEFAULT_MAX_LENGTH, model_limit or DEFAULT_MAX_LENGTH)
