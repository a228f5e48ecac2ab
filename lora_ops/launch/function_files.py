"""Records which version of the user's reward and metric files a run is using."""

from pathlib import Path

from lora_ops.evaluation.user_functions import UserFunctions
from lora_ops.training.state import TrainingState
from mlkit_core.progress import Progress


def record_function_files(functions: UserFunctions, state: TrainingState, progress: Progress) -> None:
    """Keep each file's hash in the state. If a resumed run finds another, forget its validations."""
    earlier_version = state.functions_version
    state.function_files = functions.digests
    for file, digest in state.function_files.items():
        progress.note(f"Running the functions in {file}, whose SHA-256 is {digest}")
    if earlier_version in ("", state.functions_version):
        return
    changed = [Path(file).name for file, digest in state.function_files.items() if digest not in earlier_version]
    message = f"{' and '.join(changed)} has changed, so the steps from {state.step + 1:,} on use the new version."
    if state.last_validated:
        message += " The earlier validations cannot be compared with the later ones, so they no longer count."
    progress.warn(message)
    state.first_validated = None
    state.last_validated = None
    state.best = None


def function_facts(state: TrainingState) -> dict[str, str]:
    """Return the name and the hash of each file, as facts about the run."""
    files = [f"{Path(file).name} sha256:{digest}" for file, digest in state.function_files.items()]
    return {"function_files": ", ".join(files)} if files else {}
