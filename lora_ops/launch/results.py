"""Declares what a training run returns, in parts that the other `optimize` commands share.

The docstring of each field is its help text. The keys of a result's JSON follow its base classes from last to first.
"""

from typing import Literal

from clearml_ops.domain.entities import Status
from lora_ops.choices import BackendName, EnginePath, ObjectiveName, PolicyName, Quantization
from mlkit_core.operation import Result


class DataCounts(Result):
    """What happened to the rows when the data was read."""

    skipped_rows: int | None = None
    """The rows that were left out, because they are invalid or have nothing to learn."""
    truncated_rows: int | None = None
    """The rows that were truncated to the maximum sequence length, and still used."""
    duplicate_rows: int | None = None
    """The rows that repeat an earlier one, and were still used."""
    thinking: Literal["on", "off"] | None = None
    """The thinking mode that chats were rendered in; null for plain text."""
    warnings: list[str] = []
    """The warnings, such as what mlkit guessed, rewrote or left out."""


class ExecutionReport(Result):
    """Where and how the model was run."""

    device: str | None = None
    """The device that did the work."""
    dtype: str | None = None
    """The compute dtype."""
    weight_dtype: str | None = None
    """The dtype of the frozen weights, apart from the quantized ones."""
    quantize: Quantization | None = None
    """Whether the layers' frozen weights were held in 4 bits."""
    path: EnginePath | None = None
    """fused: hand-derived layers. general: the model's layers with mlkit's loss. stock: the model's own forward."""
    path_reason: str | None = None
    """The reason why that path was chosen."""
    autograd_blocks: list[str] = []
    """Fused-path modules that ran under autograd. Empty for new runs."""
    backend: BackendName | None = None
    """The kernels that ran."""
    backend_reason: str | None = None
    """The reason why those kernels were chosen."""
    streamed_layers: int | None = None
    """The layers whose frozen weights were read again for every pass, and not held on the device."""
    peak_bytes: int | None = None
    """The measured peak of tensor memory on the device, weights included."""


class PreferenceFigures(Result):
    """The objective, and the metrics that only preference objectives have."""

    objective: ObjectiveName | None = None
    """The loss that was used."""
    reward_accuracy: float | None = None
    """The fraction of pairs whose chosen reply has the higher reward. A run measures it on its validation pairs."""
    reward_margin: float | None = None
    """The mean of the chosen reply's reward minus the rejected reply's."""


class SampleReply(Result):
    """A prompt from the data, with the model's reply."""

    row: str
    """Where the prompt's row is in the data."""
    prompt: str
    """The prompt's last message."""
    reference: str | None
    """The reply that the data gives."""
    reply: str
    """The model's reply, with its adapter."""
    base_reply: str | None = None
    """The reply without the adapter, before training, or of the adapter that is compared."""
    reward: float | None = None
    """The reply's reward, if grpo sampled it."""


class RunState(Result):
    """A run's ids and its status."""

    task_id: str
    """The run's id in the local store, or in ClearML for one that no machine has begun."""
    clearml_task_id: str | None = None
    """The run's task in ClearML. A run that trained here gives it only once it has been mirrored in full."""
    status: Status
    """The run's state."""


class _TrainMetrics(RunState):
    """The fields that only `optimize train` returns."""

    adapter: str
    """The adapter's folder. For a run on a ClearML queue, the id that will name it."""
    checkpoints: list[str] = []
    """The adapters that {--keep-checkpoints} kept, the earliest first."""
    reward: float | None = None
    """For grpo: the saved adapter's mean reward on the validation prompts, or without those the last step's."""
    base_reward: float | None = None
    """The mean reward on the validation prompts before training."""
    kl: float | None = None
    """For distill: the KL divergence from the teacher for each token, estimated from the same replies as reward."""
    base_kl: float | None = None
    """The KL divergence on the validation prompts before training."""
    rollout_metrics: dict[str, float] = {}
    """More about those replies, such as each reward's mean, their length, and the fraction that was cut."""
    function_files: dict[str, str] = {}
    """The SHA-256 of each file that a reward or a metric came from."""
    revision: str | None = None
    """The commit of the base model, if that is on the Hub."""
    log: str | None = None
    """The file that a detached run writes its progress to."""
    trainable_parameters: int | None = None
    """The number of parameters in the adapter."""
    adapted_modules: list[str] = []
    """The matrices that the adapter adapts, by their path within a layer."""
    steps: int | None = None
    """The optimizer steps that were taken."""
    tokens: int | None = None
    """The tokens in the rows that were trained on, over all epochs."""
    train_seconds: float | None = None
    """The time spent in steps, sampling and DPO's reference pass, without loading, evaluating and saving."""
    first_loss: float | None = None
    """The first step's loss: per supervised token, or per pair."""
    final_loss: float | None = None
    """The last step's loss."""
    eval_loss: float | None = None
    """The saved adapter's validation loss."""
    base_eval_loss: float | None = None
    """The validation loss before the first step."""
    metrics: dict[str, float] = {}
    """The saved adapter's validation score for each metric in {--eval-metric}."""
    base_metrics: dict[str, float] = {}
    """The same scores before the first step."""
    samples: list[SampleReply] = []
    """A few of the saved adapter's replies for {--eval-metric}, or else of those that grpo or distill sampled."""
    stopped_early: bool | None = None
    """Whether the run ended before its last step, since patience ran out or it was cancelled and saved."""
    overlapping_rows: int | None = None
    """The validation rows whose prompt is also trained on."""
    best_step: int | None = None
    """The step that the saved adapter is from, when there is validation data."""
    memory: PolicyName | None = None
    """The gradient checkpointing policy that ran. It is mixed if auto recomputed only some layers."""
    kept_layers: int | None = None
    """The layers that were not recomputed, in the micro-batch that had the fewest."""
    ranks: int | None = None
    """The world size: the processes that shared the work. peak_bytes is the highest of theirs."""
    shards: int | None = None
    """With {--shard}, the ranks that one copy of the weights was spread over."""


class TrainResult(DataCounts, ExecutionReport, PreferenceFigures, _TrainMetrics):
    """The outcome of a training run. A detached run has no metrics yet."""

    def summary_metrics(self) -> dict[str, float]:
        """Return the metrics that runs are ranked and checked by, without those that this run lacks."""
        values = {
            "reward": self.reward,
            "kl": self.kl,
            "eval_loss": self.eval_loss,
            **self.metrics,
            "reward_accuracy": self.reward_accuracy,
            "reward_margin": self.reward_margin,
            "best_step": self.best_step,
            "final_loss": self.final_loss,
        }
        return {name: value for name, value in values.items() if value is not None}
