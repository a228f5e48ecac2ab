"""What the `optimize` operations return."""

from typing import Literal

from mlkit_core.operation import Result
from mlkit_core.store.runs import Status


class RowNote(Result):
    row: str
    """Where the row is, such as "line 12"."""
    kind: Literal["invalid", "nothing_to_learn", "truncated"]
    """What happened to it. Truncated rows are still trained on."""
    reason: str
    """Why."""


class DataCounts(Result):
    skipped_rows: int | None = None
    """Rows left out: invalid, or with nothing to learn."""
    truncated_rows: int | None = None
    """Rows that were cut to the maximum length, and still used."""
    warnings: list[str] = []
    """What was guessed, rewritten or left out."""


class Execution(Result):
    device: str | None = None
    """The device that did the work."""
    dtype: str | None = None
    """The type of the frozen weights and the products."""
    path: Literal["fused", "general", "stock"] | None = None
    """fused: hand-derived layers. general: the model's layers with mlkit's loss. stock: the model's own forward."""
    path_reason: str | None = None
    """Why that path."""
    backend: Literal["torch", "triton"] | None = None
    """The kernels that ran."""
    backend_reason: str | None = None
    """Why those kernels."""
    peak_bytes: int | None = None
    """The measured peak of tensor memory on the device, weights included."""


class RunState(Result):
    task_id: str
    """The run's id in the local store."""
    status: Status
    """The run's state."""


class CancelResult(RunState):
    step: int
    """The steps that the run has taken."""
    reason: str | None
    """Why the run ended, and what to do next."""


class _TrainFigures(RunState):
    adapter: str
    """The adapter's folder."""
    log: str | None = None
    """The file that a detached run writes its progress to."""
    clearml_task_id: str | None = None
    """The run's task in ClearML, once all of the run is there."""
    steps: int | None = None
    """Optimizer steps taken."""
    tokens: int | None = None
    """Tokens in the rows trained on, over all epochs."""
    train_seconds: float | None = None
    """Time in optimizer steps, without loading, evaluating and saving."""
    first_loss: float | None = None
    """The first step's loss per supervised token."""
    final_loss: float | None = None
    """The last step's loss per supervised token."""
    eval_loss: float | None = None
    """The saved adapter's loss on the held-out data."""
    best_step: int | None = None
    """The step that the saved adapter is from, when there is held-out data."""
    memory: Literal["keep", "recompute", "mixed"] | None = None
    """The policy that ran. mixed: auto kept some layers and recomputed others."""
    kept_layers: int | None = None
    """The fewest layers that any micro-batch kept."""


class TrainResult(DataCounts, Execution, _TrainFigures):
    """A detached run has no figures yet."""


class _EvalFigures(Result):
    loss: float
    """Cross-entropy per supervised token, in nats."""
    perplexity: float | None
    """exp(loss); null if that overflows."""
    supervised_tokens: int
    """The tokens that the loss is over."""
    rows: int
    """The rows evaluated."""
    model: str
    """The base model."""
    adapter: str | None
    """The adapter's folder."""


class EvalResult(DataCounts, Execution, _EvalFigures):
    pass


class MergeResult(Result):
    output: str
    """The merged model's folder."""
    model: str
    """The base model."""
    dtype: str
    """The type of the saved weights."""
    untied_embeddings: bool
    """Whether the head was given weights of its own, because the adapter changes it or the embeddings alone."""


class Segment(Result):
    text: str
    """A stretch of the rendered row."""
    supervised: bool
    """Whether the loss covers it."""


class Sample(Result):
    row: str
    """Where the row is."""
    tokens: int
    """Its length."""
    supervised_text: str
    """The text that the loss covers."""
    segments: list[Segment]
    """The whole row as the model sees it."""


class LengthBin(Result):
    min_tokens: int
    """The bin's lowest length."""
    max_tokens: int
    """The bin's highest length."""
    rows: int
    """The rows in it."""


class _InspectFigures(Result):
    format: str
    """messages, sharegpt, alpaca, prompt_completion, question_answer, columns or text."""
    container: str
    """jsonl, json, csv, tsv, parquet or hub."""
    rows: int
    """Rows that would be trained on."""
    tokens: int
    """Their tokens, after truncation."""
    supervised_tokens: int
    """The tokens that the loss covers."""
    max_length: int
    """The length that rows are cut to."""


class InspectResult(DataCounts, _InspectFigures):
    row_notes: list[RowNote]
    """The first 100 skipped or truncated rows of each kind."""
    lengths: list[LengthBin]
    """A histogram of the rows' lengths, after truncation."""
    samples: list[Sample]
    """The first rows."""
