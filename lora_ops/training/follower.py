"""A rank other than 0: it loads the model that rank 0 names, and carries out its orders."""

import os
import sys
import threading
from pathlib import Path

from lora_ops.loading.hardware import choose_hardware, explaining_exhaustion, sharing_cores
from lora_ops.pretrained import find_pretrained
from lora_ops.ranks import STORE_VARIABLE, Place, broadcast, joined, launched_place
from mlkit_core.errors import explain


def follow(place: Place, store_path: str | None = None) -> None:
    with joined(place, store_path), sharing_cores(place), explaining_exhaustion():
        settings, trust_remote_code, micro_batch_tokens, memory_limit = broadcast()
        hardware = choose_hardware(settings, place)
        # After the hardware: these import Triton, which must know by then whether to interpret.
        from lora_ops.loading.assembly import assemble
        from lora_ops.training.parallel import ParallelRunner

        model, hardware, _ = assemble(find_pretrained(settings, trust_remote_code), settings, hardware, memory_limit)
        runner = ParallelRunner(model, hardware, micro_batch_tokens, settings.shard)
        while order := broadcast():
            runner.carry_out(order)


def main() -> int:
    """The process that `leader.leading` starts. Its standard input closes when rank 0 dies, however that dies."""

    def exit_with_leader() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=exit_with_leader, daemon=True).start()
    place, store = launched_place(), Path(os.environ[STORE_VARIABLE])
    assert place is not None
    store.with_name(f"{place.rank}.started").touch()
    try:
        follow(place, str(store))
    except Exception as raised:  # noqa: BLE001 - the last stop
        error = explain(raised)
        sys.stderr.write(f"\n{' '.join(error.message.split())}\n")
        return error.exit_code if error.code == "rank_died" else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
