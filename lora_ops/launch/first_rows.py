"""A first look at a run's data, so that a wrong file is refused before a detached run has an id."""

from itertools import islice
from pathlib import Path

from lora_ops.data.folders import data_files
from lora_ops.data.loader import row_reader
from lora_ops.data.notes import Notes
from lora_ops.data.sources import as_list
from lora_ops.launch.recorded import columns_for
from lora_ops.launch.settings import TrainSettings
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.progress import Progress

ROWS = 1000


def check_first_rows(settings: TrainSettings, pretrained: Pretrained) -> None:
    """Only of files, which can be read again. The whole reading gives the warnings."""
    notes = Notes("", settings.skip_invalid, Progress())
    for source in map(Path, as_list(settings.data) + as_list(settings.eval_data)):
        if source.is_absolute() and (source.is_file() or source.is_dir()):
            reader = row_reader(columns_for(settings, pretrained), notes)
            list(islice(reader.read(data_files([str(source)], notes.warn, Progress())), ROWS))
