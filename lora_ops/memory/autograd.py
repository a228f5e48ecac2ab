"""Estimates a step's memory where autograd decides what is saved: in plain PEFT, and on mlkit's general path."""

from dataclasses import dataclass
from typing import ClassVar

from lora_ops.architectures.spec import (
    AttentionSpec,
    LinearSpec,
    MlpSpec,
    MoeSpec,
    RecurrentSpec,
    ShortConvSpec,
    SublayerSpec,
)
from lora_ops.memory.footprint import Footprint, LayerCost
from lora_ops.memory.setup import FLOAT32, AdaptedLayer, experts_per_token
from lora_ops.memory.tiling import DELTA_RULE_CHUNK


@dataclass(frozen=True)
class GeneralFootprint(Footprint):
    """Estimates transformers' layers with PEFT's float32 adapters, followed by mlkit's head."""

    sequence_length: int | None = None
    """The tokens form sequences of this length. By default they are all one sequence."""
    autocasts: ClassVar[bool] = False
    repeats_kv_on_gpu: ClassVar[bool] = True
    """If true, K and V count once for every head of Q on a GPU. Only a GPU without FlashAttention needs that much."""

    def layer_cost(self, layer: AdaptedLayer, tokens: int) -> LayerCost:
        saved = self._saved_bytes(layer, tokens)
        linear_workspace = self._gradient_bytes(layer, tokens) + self._weight_copy_bytes(layer)
        softmax_workspace = 2 * self._stored_scores(layer, tokens) * FLOAT32
        workspace = max(linear_workspace, softmax_workspace)
        recomputed_workspace = workspace + saved
        if self.setup.computes_in_16_bits:
            recomputed_workspace += self._hidden_bytes(tokens)
        return LayerCost(saved, workspace, recomputed_workspace)

    def _saved_bytes(self, layer: AdaptedLayer, tokens: int) -> int:
        """Return what autograd saves in a layer, beyond the layer's input."""
        setup = self.setup
        sublayers = [nested for sublayer in layer.spec.sublayers for nested in sublayer.walk()]
        saved = tokens * sum(self._saved_per_token(sublayer, layer) for sublayer in sublayers)
        # A norm saves its input in float32, and that takes the place of the layer's input.
        saved -= self._hidden_bytes(tokens)
        score_copies = 2 if setup.computes_in_16_bits else 1
        saved += self._stored_scores(layer, tokens) * (FLOAT32 + score_copies * setup.element_size)
        if self.autocasts and setup.computes_in_16_bits:  # Autocast makes 16-bit copies of the adapters.
            saved += layer.adapter_parameters * setup.element_size
        return saved + sum(self._merged_weight_bytes(layer))

    def _gradient_bytes(self, layer: AdaptedLayer, tokens: int) -> int:
        """Return the gradients that are held at once around the widest projection back to the hidden size."""
        setup = self.setup
        hidden = setup.spec.hidden_size
        output_projections = [linear for linear in layer.ranks if linear.out_features == hidden]
        widest = max(output_projections, key=lambda linear: linear.in_features)
        width = widest.in_features * experts_per_token(layer.spec)
        per_token = (2 * hidden + 2 * width) * setup.element_size
        if not layer.ranks[widest]:
            per_token += width * setup.element_size
        elif setup.computes_in_16_bits:
            per_token += width * FLOAT32
        return tokens * per_token

    def _weight_copy_bytes(self, layer: AdaptedLayer) -> int:
        """Return the most that the temporary copies of one weight take."""
        total = max(self.setup.dense_copy_bytes(linear) for linear in layer.ranks)
        total += max(self._merged_weight_bytes(layer), default=0)  # This is a merged weight's gradient.
        if self.setup.dora:  # DoRA builds W + s·BA in float32 for its norms.
            total += 3 * FLOAT32 * max(linear.weights for linear in layer.ranks)
        return total

    def _merged_weight_bytes(self, layer: AdaptedLayer) -> list[int]:
        """Return the size of each W + s·BA that PEFT builds, as it does for a MoE's adapted router and experts."""
        merged = [linear for linear, rank in layer.ranks.items() if rank and linear.is_parameter]
        return [linear.weights * self.setup.element_size for linear in merged]

    def _saved_per_token(self, sublayer: SublayerSpec, layer: AdaptedLayer) -> int:
        """Return the bytes that one sublayer saves for each token, without those of its branches."""
        size = self.setup.element_size
        hidden = self.setup.spec.hidden_size
        norms = [norm for norm in (sublayer.pre_norm, sublayer.post_norm) if norm]
        total = len(norms) * hidden * FLOAT32
        body = sublayer.body
        if isinstance(body, AttentionSpec):
            total += self._attention_saved_per_token(body)
            total += self._adapters_saved_per_token(layer, body.inputs)
            total += self._adapters_saved_per_token(layer, (body.output,), input_is_saved_anyway=True)
        elif isinstance(body, MlpSpec):
            total += 3 * body.output.in_features * size
            total += self._adapters_saved_per_token(layer, body.inputs)
            total += self._adapters_saved_per_token(layer, (body.output,))
        elif isinstance(body, MoeSpec):
            total += body.top_k * (2 * hidden + 4 * body.down.in_features) * size
        elif isinstance(body, RecurrentSpec):
            total += recurrent_module_width(body) * FLOAT32
            total += self._adapters_saved_per_token(layer, (*body.inputs, body.output))
        return total

    def _attention_saved_per_token(self, spec: AttentionSpec) -> int:
        """Return the bytes of Q, K, V and the output, of the log-sum-exp, and of QK-norm's float32 inputs."""
        repeats_kv = _stores_scores(spec) or (self.repeats_kv_on_gpu and not self.setup.on_cpu)
        kv_width = spec.q_width if repeats_kv else spec.kv_width
        normed_width = spec.q_width + spec.kv_width if spec.q_norm else 0
        return (2 * spec.q_width + 2 * kv_width) * self.setup.element_size + (spec.heads + normed_width) * FLOAT32

    def _adapters_saved_per_token(
        self, layer: AdaptedLayer, linears: tuple[LinearSpec, ...], input_is_saved_anyway: bool = False
    ) -> int:
        """Return the bytes that the adapters on these projections of one input save for each token."""
        setup = self.setup
        adapted = [linear for linear in linears if layer.ranks[linear]]
        if not adapted:
            return 0
        adapter_size = setup.element_size if self.autocasts else FLOAT32
        input_widths = sum(linear.in_features for linear in adapted)
        total = sum(layer.ranks[linear] for linear in adapted) * adapter_size
        if setup.dropout:  # Each adapter saves its own dropped input, and the mask.
            mask_size = FLOAT32 if setup.on_cpu else 1
            total += input_widths * (adapter_size + mask_size)
        elif setup.computes_in_16_bits:  # Each adapter casts the input for itself.
            total += input_widths * adapter_size
        elif not input_is_saved_anyway:  # The adapters all save the same tensor.
            total += adapted[0].in_features * adapter_size
        if setup.dora:
            total += sum(linear.out_features for linear in adapted) * (adapter_size + setup.element_size)
        return total

    def _stored_scores(self, layer: AdaptedLayer, tokens: int) -> int:
        """Return the number of attention scores that a layer stores."""
        attentions = [body for body in layer.spec.bodies if isinstance(body, AttentionSpec)]
        heads = sum(attention.heads for attention in attentions if _stores_scores(attention))
        keys_per_query = min(tokens, self.sequence_length or tokens)
        return heads * tokens * keys_per_query


def recurrent_module_width(spec: RecurrentSpec) -> int:
    """Return the float32 values that transformers' own module holds for each token, as fitted to its measured peak."""
    channels = spec.convolution.channels
    if isinstance(spec, ShortConvSpec):
        return 11 * channels
    per_head = 13 * spec.key_dim + 6 * spec.value_dim + 8 * DELTA_RULE_CHUNK
    return 3 * channels + spec.heads * per_head + 2 * spec.matrix_values // DELTA_RULE_CHUNK


def _stores_scores(spec: AttentionSpec) -> bool:
    """Return whether transformers must run its eager attention, which stores the scores, for a softcap or sinks."""
    return bool(spec.softcap) or spec.has_sinks


class PeftFootprint(GeneralFootprint):
    """Estimates plain PEFT as transformers' Trainer runs it: with the model's own loss, and in 16 bits by autocast."""

    autocasts = True
    repeats_kv_on_gpu = False

    def loss_bytes(self, tokens: int) -> int:
        """Return the memory of the log-probabilities, their gradient and the logits' gradient, all in float32."""
        spec = self.setup.spec
        per_logit = 3 * FLOAT32
        if spec.logit_softcap:
            per_logit += self.setup.element_size
        return tokens * (spec.vocab_size * per_logit + spec.hidden_size * FLOAT32)
