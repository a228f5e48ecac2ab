"""What the `optimize` operations return."""

from typing import Literal

from pydantic import computed_field

from lora_ops.choices import Baseline, Policy, Quantization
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
    """The type of the products."""
    weight_dtype: str | None = None
    """The type that the frozen weights were held in, apart from the quantised ones."""
    quantize: Quantization | None = None
    """Whether the layers' frozen weights were held in 4 bits."""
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
    memory: Policy | None = None
    """The policy that ran. mixed: auto kept some layers and recomputed others."""
    kept_layers: int | None = None
    """The fewest layers that any micro-batch kept."""
    ranks: int | None = None
    """The processes that shared the work. peak_bytes is the highest of theirs."""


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


class MemoryParts(Result):
    weights: int
    """Bytes of the frozen weights."""
    adapter: int
    """Bytes of the adapter."""
    optimizer: int
    """Bytes of the adapter's gradients and AdamW's moments."""
    activations: int
    """Bytes saved for the backward pass, and the layers' working memory where it exceeds the loss's."""
    loss: int
    """Bytes of the loss's working memory."""
    total: int
    """Their sum: the peak."""


class Measurement(Result):
    device: str
    """Where the steps ran."""
    dtype: str
    """The type of their products."""
    layers_run: int
    """The most layers that ran at once. If fewer than the model has, the figures are extrapolated."""
    layers: int
    """The model's layers."""
    peak_bytes: int
    """mlkit's peak of tensor memory, with weights and optimizer."""
    baseline_peak_bytes: int
    """The baseline's."""
    step_seconds: float
    """mlkit's time for one forward and backward pass."""
    baseline_step_seconds: float
    """The baseline's."""
    gradient_error: float
    """mlkit's, relative to plain PEFT in float64, on 64 tokens through one or two layers."""


class PlanResult(Result):
    optimization_run_id: str
    """The plan's id, for train to follow."""
    model: str
    """The model's Hub id or folder."""
    lora_rank: int
    """The adapter's rank."""
    parameters: int
    """The base model's parameters."""
    trainable_parameters: int
    """The adapter's parameters."""
    device: str
    """What the plan is for. All memory figures are for one device."""
    nproc: int
    """The number of devices."""
    shard: bool
    """Whether the layers' weights are spread over them."""
    dtype: str
    """The type of the products."""
    weight_dtype: str
    """The type of the frozen weights, apart from the quantised ones."""
    quantize: Quantization
    """Whether the layers' weights are in 4 bits."""
    max_length: int
    """The tokens in each row."""
    rows_per_pass: int
    """The rows in a micro-batch. The baselines are given the same."""
    path: Literal["fused", "general"]
    """fused: hand-derived layers. general: the model's own layers, with mlkit's loss."""
    memory: Policy
    """The fastest policy that fits, or else the smallest. mixed keeps some layers and recomputes others."""
    kept_layers: int
    """The layers that are not recomputed."""
    basis: Literal["estimated", "measured", "extrapolated"]
    """Where peak_bytes and baseline_peak_bytes come from. All other figures are estimates."""
    peak_bytes: int
    """The peak of tensor memory on the device, weights included."""
    overhead_bytes: int
    """An allowance for the runtime and for fragmentation."""
    budget_bytes: int
    """The device's memory."""
    offloaded_bytes: int
    """Held off the device: in the host's memory, or for a CPU on its disk."""
    fits: bool
    """Whether the peak and the overhead are within the budget."""
    max_sequence_length: int
    """The longest row that fits, with offload unless a policy is given. The model's own limit may be lower."""
    baseline: Baseline
    """What the saving is against: PEFT with checkpointing, or plain PEFT where mlkit spends memory on speed."""
    baseline_peak_bytes: int
    """The baseline's peak."""
    parts: dict[Literal["mlkit"] | Baseline, MemoryParts]
    """The estimated peak by part, for mlkit and both baselines."""
    would_fit_with: list[str]
    """If the run does not fit, changes that would each make it."""
    measurement: Measurement | None = None
    """Real steps on random weights, if they were asked for."""
    warnings: list[str]
    """What the figures do not cover."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def vram_peak_memory_savings_pct(self) -> float:
        """How far peak_bytes is below baseline_peak_bytes, in percent."""
        return round(100 * (1 - self.peak_bytes / self.baseline_peak_bytes), 1)
