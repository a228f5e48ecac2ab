"""Runs a rank other than 0, which loads the model that rank 0 describes and then follows its commands."""

from dataclasses import replace
from typing import Any

import torch

from lora_ops.failures import translating_oom_errors
from lora_ops.loading.assembly import load_for_training
from lora_ops.loading.hardware import Hardware, choose_device, sharing_cores
from lora_ops.model.replica import Replica
from lora_ops.rank_info import RankInfo
from lora_ops.training.allocator import keep_freed_memory
from lora_ops.training.distributed.group import broadcast, joined, store_on_this_machine, wait_for_all_ranks
from lora_ops.training.distributed.model import MultiRankModel
from lora_ops.training.distributed.own_files import with_own_files
from mlkit_core.errors import Failed, MlkitError
from mlkit_core.process import Channel
from mlkit_core.progress import Progress


def follow(rank: RankInfo, given_model: str | None = None) -> None:
    """Work until rank 0 has no more commands. `given_model` is the model that this machine's command line names."""
    first_command = broadcast()
    if first_command is None:  # The run needed no training, as when a request is repeated.
        return
    recipe, limits = first_command
    with sharing_cores(rank), translating_oom_errors(), with_own_files(recipe, rank, given_model) as recipe:
        recipe = replace(recipe, hardware=_on_own_device(recipe.hardware, rank))
        replica = Replica(load_for_training(recipe, rank, Progress(), wait_for_all_ranks), limits)
        if replica.hardware.device.type == "cpu":
            keep_freed_memory(is_memory_scarce=recipe.streaming is not None)
        wait_for_all_ranks()
        # Rank 0 gives the same warnings, so this rank gives none.
        MultiRankModel(replica, warn=lambda warning: None).follow()


def _on_own_device(hardware: Hardware, rank: RankInfo) -> Hardware:
    """Return the hardware that rank 0 chose, with this rank's GPU in place of its own."""
    if hardware.device.type == "cpu":
        return hardware
    first_gpu = "cuda" if hardware.config.device == "auto" else hardware.config.device
    device = choose_device(first_gpu, rank)
    torch.cuda.set_device(device)
    return replace(hardware, device=device)


def main(argument: dict[str, Any], channel: Channel) -> None:
    """Run as a child process of rank 0."""
    channel.send(result="started")
    try:
        rank = RankInfo(*argument["rank"])
        with joined(rank, store_on_this_machine(argument["store"])):
            follow(rank)
    except MlkitError as error:
        if error.code == "rank_died":
            raise
        # Rank 0 takes the exit code of `Unavailable` to mean that this rank only lost touch with another.
        raise Failed(error.code, error.message, error.hint) from error
