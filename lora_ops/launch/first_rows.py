"""Reads the first rows of a run's data, so that a wrong file is refused before a detached run gets an id."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

from lora_ops.chat.loader import row_reader
from lora_ops.data.folders import data_files
from lora_ops.data.notes import Notes
from lora_ops.data.sources import as_list
from lora_ops.launch.function_flags import scores_of
from lora_ops.launch.recorded import columns_for, with_columns_for_scores
from lora_ops.launch.settings import TrainSettings
from lora_ops.loading.pretrained import Pretrained
from lora_ops.training.state import TrainingState
from mlkit_core.progress import Progress

ROWS_TO_CHECK = 1000


def check_first_rows(settings: TrainSettings, pretrained: Pretrained, resumed: TrainingState | None) -> None:
    """Raise if the start of a local data file or folder cannot be read as rows.

    A pipe is skipped, because it can be read only once. Warnings are dropped, because the run will give them itself.
    """
    earlier_rules = resumed is not None and resumed.earlier_rules.row_reading
    config = replace(columns_for(settings, pretrained), earlier_rules=earlier_rules)
    config = with_columns_for_scores(config, scores_of(settings))
    notes = Notes("", settings.skip_invalid, Progress())
    for source in map(Path, as_list(settings.data) + as_list(settings.eval_data)):
        can_be_read_again = source.is_absolute() and (source.is_file() or source.is_dir())
        if can_be_read_again:
            reader = row_reader(config, notes)
            files = data_files([str(source)], notes.warn, Progress())
            list(islice(reader.read(files), ROWS_TO_CHECK))
