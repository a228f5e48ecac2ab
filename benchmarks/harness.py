"""Runs lm-evaluation-harness on an adapter twice: through `mlkit session serve`, and on its own transformers back end.

It needs `pip install 'lm_eval[api]'`, and must be run from the repository's root.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager
from tabulate import tabulate

from benchmarks.models import save_small_adapter
from benchmarks.recipe import SMALL_MODEL
from benchmarks.servers import mlkit_server

TASK = "general_knowledge"


def evaluate(backend: str, **arguments: Any) -> tuple[dict[str, float], list[tuple[float, bool]]]:
    """Return the task's scores, and for each possible answer its log-likelihood and whether it is the greedy one."""
    tasks = TaskManager(include_path="examples/harness", include_defaults=False)
    output = simple_evaluate(model=backend, model_args=arguments, tasks=[TASK], task_manager=tasks)
    scores = {name: output["results"][TASK][f"{name},none"] for name in ("acc", "acc_norm")}
    return scores, [answer for sample in output["samples"][TASK] for answer in sample["filtered_resps"]]


def main(options: argparse.Namespace, scratch: Path) -> None:
    adapter = options.adapter or scratch / "adapter"
    if not options.adapter:
        save_small_adapter(options.model, adapter)
    with mlkit_server(f"--model={options.model}", f"--adapter=tuned={adapter}", "--dtype=float32") as server:
        url = f"{server.url}/v1/completions"
        our_scores, ours = evaluate(
            "local-completions", model="tuned", base_url=url, tokenizer=options.model, batch_size=8
        )
    their_scores, theirs = evaluate("hf", pretrained=options.model, peft=str(adapter), dtype="float32", device="cpu")

    print(tabulate([{"": "mlkit"} | our_scores, {"": "transformers"} | their_scores], "keys"))
    pairs = list(zip(ours, theirs, strict=True))
    largest_difference = max(abs(our[0] - their[0]) for our, their in pairs)
    print(f"Over {len(pairs)} answers, the log-likelihoods differ by at most {largest_difference:.1e}.")
    print(f"They disagree on whether it is the greedy one for {sum(our[1] != their[1] for our, their in pairs)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--adapter", type=Path, help="By default, one with small random weights.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLKIT_HOME"] = f"{folder}/home"
        main(parser.parse_args(), Path(folder))
