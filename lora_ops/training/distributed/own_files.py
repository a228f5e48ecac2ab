"""Gives each machine of a run the files that rank 0's recipe names, without a shared disk.

A model in a folder is too large to send, so each machine finds its own copy, and the copies are compared. The adapter
that the run continues and the features of its images are sent. Every rank must call `with_own_files` at the same point.
"""

import os
import platform
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lora_ops.loading.adapter_files import ADAPTER_CONFIG, read_adapter
from lora_ops.loading.assembly import Recipe
from lora_ops.loading.feature_stores import FeatureFolder
from lora_ops.loading.model_files import weight_files
from lora_ops.loading.pretrained import Pretrained
from lora_ops.rank_info import RankInfo
from lora_ops.training.distributed.group import broadcast, gather_when_ready
from mlkit_core.errors import BadInput, MlkitError, NotFound
from mlkit_core.home import home_folder
from mlkit_core.spelling import flag
from mlkit_core.text import file_digest


class _ModelCopy(NamedTuple):
    """Describes the model's folder on one machine."""

    host: str
    folder: Path
    digests: dict[str, str]
    """This has the SHA-256 of the config and of each weight file. It is empty if any of them cannot be read."""


@contextmanager
def with_own_files(recipe: Recipe, rank: RankInfo, given_model: str | None = None) -> Iterator[Recipe]:
    """Yield the recipe with paths that this machine can read. `given_model` is the model on its own command line."""
    if rank.world_size == rank.local_world_size:
        yield recipe
        return
    pretrained = recipe.pretrained
    with tempfile.TemporaryDirectory(prefix="rank-", dir=home_folder("scratch")) as scratch:
        if Path(pretrained.name).is_absolute():
            pretrained = replace(pretrained, name=str(_own_model(pretrained, rank, given_model)))
        if adapter := pretrained.adapter:
            names = [ADAPTER_CONFIG, adapter.weights_name, "generation_config.json"]
            folder = _send_files(adapter.folder, names, rank, Path(scratch, "adapter"))
            pretrained = replace(pretrained, adapter=read_adapter(folder))
        features = recipe.image_features
        # The folder's name is random, so a machine that has it shares that disk with rank 0.
        if isinstance(features, FeatureFolder) and not all(gather_when_ready(features.folder.is_dir())):
            names = [path.name for path in features.folder.glob("*")]
            features = FeatureFolder(_send_files(features.folder, names, rank, Path(scratch, "features")))
        yield recipe if rank.is_on_first_machine else replace(recipe, pretrained=pretrained, image_features=features)


def _own_model(leaders_model: Pretrained, rank: RankInfo, given_model: str | None) -> Path:
    """Return this machine's folder of the model. Raise, on every rank, unless all the machines have the same files."""
    leaders_folder = Path(leaders_model.name)
    leaders_working_folder = broadcast(Path.cwd())
    candidates = [Path(given_model).expanduser()] if given_model else []
    if leaders_folder.is_relative_to(leaders_working_folder):
        candidates.append(leaders_folder.relative_to(leaders_working_folder))
    found = next((each for each in candidates if (each / "config.json").is_file()), leaders_folder)
    folder = leaders_folder if rank.is_on_first_machine else found.resolve()

    own_copy = None
    if rank.local_rank == 0:
        own_copy = _ModelCopy(platform.node(), folder, _digests(replace(leaders_model, name=str(folder), adapter=None)))
    first, *others = [copy for copy in gather_when_ready(own_copy) if copy]
    for other in others:
        if not other.digests:
            message = f"The machine {other.host} has no whole model in {other.folder}."
            raise NotFound(
                "model_not_found", message, f"Copy it there, or give that machine its own {flag('--model')}."
            )
        differing = {name for name, _ in first.digests.items() ^ other.digests.items()}
        if differing:
            message = (
                f"The machines have different models: {min(differing)} in {other.folder} on {other.host} "
                f"is not the same as in {first.folder} on {first.host}."
            )
            raise BadInput("model_changed", message, "Copy the model from one machine to the others.")
    return folder


def _digests(model: Pretrained) -> dict[str, str]:
    """Hash the files that loading the model would read. Other files in its folder may differ between machines."""
    config = Path(model.name, "config.json")
    if not config.is_file():
        return {}
    try:
        return {os.path.relpath(path, model.name): file_digest(path) for path in (config, *weight_files(model))}
    except (MlkitError, OSError, ValueError, KeyError):  # The other ranks are waiting, so all must raise together.
        return {}


def _send_files(folder: Path, names: Sequence[str], rank: RankInfo, target: Path) -> Path:
    """Copy rank 0's files to the first rank of each other machine, and return the folder that has them on this one."""
    receives = rank.local_rank == 0 and not rank.is_on_first_machine
    target.mkdir()
    for name in broadcast([name for name in names if (folder / name).is_file()]):
        content = broadcast((folder / name).read_bytes() if rank.rank == 0 else None)
        if receives:
            (target / name).write_bytes(content)
    folders = gather_when_ready(target if receives else folder)
    return folders[rank.rank - rank.local_rank]
