"""Estimates a step's memory on the fused path, by counting the tensors that `engine/blocks/` allocates.

What a block saves is exact, and its workspace is an upper bound. A *width* is a number of values for each token.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from lora_ops.architectures.spec import (
    AttentionSpec,
    Body,
    DeltaNetSpec,
    LinearSpec,
    MlpSpec,
    MoeSpec,
    ParallelSpec,
    ShortConvSpec,
    SublayerSpec,
)
from lora_ops.memory.footprint import Footprint, LayerCost
from lora_ops.memory.setup import FLOAT32, AdaptedLayer, Setup
from lora_ops.memory.tiling import (
    DELTA_RULE_CHUNK,
    MAX_FLASH_HEAD_DIM,
    MIN_JOINED_TOKENS,
    REFERENCE_CONVOLUTION_TOKENS,
    SCORED_QUERIES,
    Tiling,
    ceil_div,
    padded_head_dim,
)


class BlockCost(NamedTuple):
    """Holds the bytes that one block needs."""

    saved: int
    """The block saves this much if its layer is kept."""
    workspace: int
    """Its passes hold at most this much more."""
    recomputed: int
    """If nothing was saved, its backward pass holds this much beyond the workspace."""


class FusedFootprint(Footprint):
    """Estimates mlkit's hand-derived layers, followed by its head."""

    def layer_cost(self, layer: AdaptedLayer, tokens: int) -> LayerCost:
        sublayers = layer.spec.sublayers
        # Each sublayer after the first also saves its own input.
        saved = (len(sublayers) - 1) * self._hidden_bytes(tokens)
        chunk_costs = []
        for sublayer in sublayers:
            # A sublayer saves for all the tokens, but works on one chunk of them at a time.
            saved += _BlockEstimator(self.setup, self.tiling, layer, tokens).cost(sublayer).saved
            chunk_tokens = min(tokens, self.tiling.chunk_tokens(sublayer))
            chunk_costs.append(_BlockEstimator(self.setup, self.tiling, layer, chunk_tokens).cost(sublayer))

        held = self._held_during_backward(layer, tokens)
        kept_workspace = max(cost.workspace for cost in chunk_costs)
        # What the first sublayer recomputes is held until the end, while the later ones run their backward passes.
        first, *later = chunk_costs
        later_workspaces = [cost.workspace + cost.recomputed for cost in later]
        recomputed_workspace = first.recomputed + max(first.workspace, *later_workspaces)
        return LayerCost(saved, held + kept_workspace, held + recomputed_workspace)

    def _held_during_backward(self, layer: AdaptedLayer, tokens: int) -> int:
        """Return what a layer's backward pass holds from start to end, whichever block is running."""
        size = self.setup.element_size
        residual_gradients = len(layer.spec.sublayers)
        if layer.spec.output_scale:
            residual_gradients += 1
        held = residual_gradients * self._hidden_bytes(tokens)
        held += layer.adapter_parameters * FLOAT32  # These are the adapters' gradients.
        if size != FLOAT32:  # The adapters are copied into the compute dtype.
            held += layer.adapter_parameters * size
        for linear, rank in layer.ranks.items():
            if linear.experts > 1:  # The experts' B and its gradient are copied from and to PEFT's layout.
                held += 2 * linear.experts * linear.out_features * rank * FLOAT32
        return held


@dataclass(frozen=True)
class _BlockEstimator:
    """Estimates the blocks of one layer for a given number of tokens."""

    setup: Setup
    tiling: Tiling
    layer: AdaptedLayer
    tokens: int

    def cost(self, sublayer: SublayerSpec) -> BlockCost:
        """Return the cost of a block together with its norms."""
        hidden_size = self.setup.spec.hidden_size
        hidden = self._bytes(hidden_size)
        saved, workspace, recomputed = self._body_cost(sublayer.body)
        workspace = max(workspace, hidden + self._norm_workspace(hidden_size))
        if sublayer.post_norm:  # Its backward pass needs the block's output, and so a whole forward pass.
            return BlockCost(saved + hidden, workspace + hidden, recomputed=saved + hidden)
        if sublayer.residual_scale != 1:  # The block is given a scaled copy of the gradient.
            workspace += hidden
        return BlockCost(saved, workspace, recomputed)

    def _body_cost(self, body: Body) -> BlockCost:
        match body:
            case AttentionSpec():
                return self._attention(body)
            case MlpSpec():
                return self._mlp(body)
            case MoeSpec():
                return self._moe(body)
            case ShortConvSpec():
                return self._short_conv(body)
            case DeltaNetSpec():
                return self._delta_net(body)
            case ParallelSpec():
                return self._parallel(body)

    def _parallel(self, spec: ParallelSpec) -> BlockCost:
        branches = [self.cost(branch) for branch in spec.branches]
        input_and_sum = self._bytes(2 * self.setup.spec.hidden_size)
        return BlockCost(
            saved=sum(branch.saved for branch in branches),
            workspace=input_and_sum + max(branch.workspace for branch in branches),
            recomputed=max(branch.recomputed for branch in branches),
        )

    def _attention(self, spec: AttentionSpec) -> BlockCost:
        q = spec.q_width
        kv = spec.kv_width
        projected = sum(linear.out_features for linear in spec.inputs)
        log_sum_exp = self._float32_bytes(spec.heads)
        saved = self._bytes(projected + q + self._total_rank(*spec.inputs, spec.output)) + log_sum_exp

        # The backward pass has three phases, and the workspace is that of the largest.
        in_kernel = self._attention_operands(spec) + self._attention_kernel_workspace(spec)
        in_qk_norm = self._bytes(q + 2 * kv) + self._norm_workspace(q) if spec.q_norm else 0
        gradient_copies = 2 if len(spec.inputs) == 1 else 1  # A fused projection needs its gradients joined.
        in_projections = self._bytes(gradient_copies * projected) + self._projection_workspace(*spec.inputs)
        return BlockCost(saved, max(in_kernel, in_qk_norm, in_projections), recomputed=saved)

    def _attention_operands(self, spec: AttentionSpec) -> int:
        """Return the size of the output's gradient, of Q and K after RoPE, and of dQ, dK and dV."""
        width = 3 * spec.q_width + 3 * spec.kv_width
        if spec.v_norm:
            width += spec.kv_width
        if spec.has_output_gate:
            width += spec.q_width
        return self._bytes(width)

    def _attention_kernel_workspace(self, spec: AttentionSpec) -> int:
        """Return what the attention kernel's backward pass allocates for itself."""
        setup = self.setup
        q = spec.q_width
        kv = spec.kv_width
        # FlashAttention sums dQ in float32, and has dK and dV for every head. A shared prefix copies K and V.
        in_flash = self._float32_bytes(q + 2 * kv) + self._bytes(2 * q + 2 * kv)
        if setup.native:  # The kernel holds one head's K and V, and each thread's dK and dV.
            return self._float32_bytes((2 + 2 * setup.threads) * padded_head_dim(spec.head_dim))
        if setup.triton:
            takes_flash = not spec.softcap and spec.head_dim <= MAX_FLASH_HEAD_DIM
            return in_flash if takes_flash else self._float32_bytes(spec.heads)  # Triton's kernel holds dout·out.

        # What is left is the reference kernel.
        total = 0
        if spec.softcap or (spec.has_sinks and not setup.on_cpu):
            total += self._stored_scores_workspace(spec)
        elif setup.on_cpu:
            total += self._cpu_sdpa_workspace(spec)
        if not setup.on_cpu:  # SDPA works as FlashAttention does, with K and V repeated and the output computed again.
            total += in_flash + self._bytes(3 * q - 2 * kv)
        elif setup.computes_in_16_bits:  # dK and dV are summed in float32.
            total += self._float32_bytes(2 * kv)
        return total

    def _stored_scores_workspace(self, spec: AttentionSpec) -> int:
        """Return what the reference kernel holds where it stores the scores of one block of queries."""
        queries = min(self.tokens, SCORED_QUERIES)
        keys = min(self.tokens, (spec.window or self.tokens) + SCORED_QUERIES)
        # It holds the scores, the probabilities and their gradient, and in 16 bits also a rounded copy.
        per_score = 3 * FLOAT32
        if self.setup.computes_in_16_bits:
            per_score += self.setup.element_size
        scores = queries * keys * spec.heads * per_score
        mask = queries * keys * 6
        for_keys = keys * 4 * spec.kv_width * FLOAT32
        for_queries = queries * 3 * spec.q_width * FLOAT32
        return scores + mask + for_keys + for_queries

    def _cpu_sdpa_workspace(self, spec: AttentionSpec) -> int:
        """Return what PyTorch's CPU attention holds: two tiles of scores for each thread, and float32 copies."""
        # PyTorch chooses its tiles by the number of tokens.
        if self.tokens >= 768:
            tile_queries = 256
        elif self.tokens >= 192:
            tile_queries = 64
        else:
            tile_queries = 32
        tile_scores = min(self.tokens, tile_queries) * min(self.tokens, 512)
        copied_width = spec.q_width + 2 * spec.kv_width
        if self.setup.computes_in_16_bits:
            copied_width += 3 * spec.q_width + 2 * spec.kv_width
        return self.setup.threads * 2 * tile_scores * FLOAT32 + self._float32_bytes(copied_width)

    def _mlp(self, spec: MlpSpec) -> BlockCost:
        hidden = self.setup.spec.hidden_size
        width = spec.output.in_features
        is_fused = len(spec.inputs) == 1
        inputs = list(spec.inputs)
        if spec.output_gate:
            inputs.append(spec.output_gate)
        projected = sum(linear.out_features for linear in inputs)
        saved = self._bytes(projected + self._total_rank(*inputs, spec.output))

        # The backward pass has three phases, and the workspace is that of the largest.
        in_output = self._bytes(hidden) + self._projection_workspace(spec.output)
        if spec.output_gate:
            in_output += self._bytes(2 * hidden)
        # The activation, gate and up each have a gradient, and a fused projection needs the last two joined.
        wide_gradients = 4 if is_fused else 3
        in_activation = self._bytes(hidden + wide_gradients * width)
        in_inputs = self._bytes(2 * width) + self._projection_workspace(*inputs)
        recomputed = saved - self._bytes(width) if is_fused else saved
        return BlockCost(saved, max(in_output, in_activation, in_inputs), recomputed)

    def _moe(self, spec: MoeSpec) -> BlockCost:
        hidden = self.setup.spec.hidden_size
        experts = spec.down.experts
        saved = self._bytes(experts + spec.top_k * spec.gate_up.out_features)

        input_copies = 3 if spec.expert_norm else 1  # The router and the experts may each have a norm of their own.
        inputs = self._bytes(input_copies * hidden) + self._float32_bytes(hidden)
        # The router has a few values for each expert, and the sort a few 64-bit indices for each row.
        routing = self._float32_bytes(5 * experts + 12 * spec.top_k)

        rows = min(self.tokens * spec.top_k, self.tiling.expert_rows)
        section = replace(self, tokens=rows)
        width = spec.down.in_features
        ranks = 2 * self._total_rank(spec.gate_up, spec.down)
        # A section's backward pass has four phases, and the workspace is that of the largest.
        in_down = section._bytes(hidden + 3 * width + ranks)
        # The activation, gate and up each have a gradient, and the last two are joined.
        wide_tensors = 5
        if spec.transposed and self.setup.has_temporaries:  # The reference kernel clamps copies of gate and up.
            wide_tensors += 1
        in_activation = section._bytes(wide_tensors * width + ranks)
        in_gate_up = section._bytes(2 * hidden + 2 * width + ranks)
        in_sum = section._bytes(hidden) + section._float32_bytes(hidden) if self.setup.computes_in_16_bits else 0
        in_matmuls = max(in_down, in_gate_up) + self._largest_dense_copy(spec.gate_up, spec.down)
        workspace = inputs + routing + max(in_matmuls, in_activation, in_sum)
        return BlockCost(saved, workspace, recomputed=section._bytes(2 * width))

    def _short_conv(self, spec: ShortConvSpec) -> BlockCost:
        width = spec.convolution.channels
        saved = self._bytes(3 * width + self._total_rank(*spec.inputs, spec.output))

        # The backward pass has four phases, and the workspace is that of the largest.
        in_output = self._bytes(width) + self._projection_workspace(spec.output)
        in_convolution = self._bytes(3 * width) + self._convolution_workspace(width)
        in_gates = self._bytes(5 * width)
        in_inputs = self._bytes(3 * width) + self._projection_workspace(*spec.inputs)
        return BlockCost(saved, max(in_output, in_convolution, in_gates, in_inputs), recomputed=saved)

    def _delta_net(self, spec: DeltaNetSpec) -> BlockCost:
        qkv = spec.convolution.channels
        values = spec.value_width
        projected = sum(linear.out_features for linear in spec.inputs)
        saved = self._bytes(projected + values + self._total_rank(*spec.inputs, spec.output))

        # The backward pass has four phases, and the workspace is that of the largest.
        in_output = self._bytes(2 * values) + self._projection_workspace(spec.output)
        # The gate and the output have gradients. Q, K and V are held before and after SiLU, and have gradients too.
        in_rule = self._bytes(2 * values + 3 * qkv) + self._float32_bytes(4 * spec.heads)
        one_call = replace(self, tokens=self.tiling.delta_rule_tokens(self.tokens))
        in_rule += one_call._delta_rule_workspace(spec) + one_call._shared_prefixes_workspace(spec)
        in_convolution = self._bytes(values + 2 * qkv) + self._convolution_workspace(qkv)
        in_inputs = self._bytes(projected) + self._projection_workspace(*spec.inputs)
        return BlockCost(saved, max(in_output, in_rule, in_convolution, in_inputs), recomputed=saved)

    def _delta_rule_workspace(self, spec: DeltaNetSpec) -> int:
        """Return what the delta rule's backward pass allocates for itself."""
        chunks = ceil_div(self.tokens, DELTA_RULE_CHUNK)
        # The reference holds a state for each chunk, and what autograd saves for one chunk.
        per_head = 12 * spec.key_dim + 8 * spec.value_dim + 10 * DELTA_RULE_CHUNK
        one_chunk = min(self.tokens, DELTA_RULE_CHUNK) * spec.heads * per_head + 5 * spec.matrix_values
        in_reference = (chunks * spec.matrix_values + one_chunk) * FLOAT32
        if self.setup.on_cpu:
            return in_reference
        # flash-linear-attention holds a state and its gradient for each chunk, and a sequence may end in a short one.
        chunks += self.tokens // MIN_JOINED_TOKENS
        in_library = 2 * chunks * spec.matrix_values * self.setup.element_size
        in_library += self._bytes(spec.heads * (3 * spec.key_dim + 4 * spec.value_dim))
        return in_library if self.setup.triton else max(in_library, in_reference)

    def _shared_prefixes_workspace(self, spec: DeltaNetSpec) -> int:
        """Return what the delta rule holds in addition if the sequences share prefixes."""
        qkv = spec.convolution.channels
        # Without shared prefixes, flash-linear-attention makes such a copy of Q, K and V itself.
        gathered_and_summed = self._bytes(qkv + spec.value_width) + self._float32_bytes(qkv)
        # A call has the first and last states of its segments, and their gradients.
        states = 4 * self.tiling.delta_rule_segments + 2 * (1 + self.tokens // MIN_JOINED_TOKENS)
        return gathered_and_summed + states * spec.matrix_values * FLOAT32

    def _convolution_workspace(self, channels: int) -> int:
        """Return the float32 sum and the gathered copy that the reference holds. Triton's kernel holds neither."""
        if self.setup.triton:
            return 0
        tokens = min(self.tokens, REFERENCE_CONVOLUTION_TOKENS) if self.setup.on_cpu else self.tokens
        copies = 3 if self.setup.computes_in_16_bits else 2
        return copies * tokens * channels * FLOAT32

    def _projection_workspace(self, *linears: LinearSpec) -> int:
        """Return what the backward pass of these projections of one input holds.

        That is the input and its gradient, beside either a dropout mask, or a matmul's weight and result.
        """
        setup = self.setup
        input_width = linears[0].in_features
        input_bytes = self._bytes(input_width)
        stores_mask = setup.on_cpu and setup.dropout and self._total_rank(*linears) > 0
        in_dropout = input_bytes + self._float32_bytes(input_width) if stores_mask else 0
        in_matmul = self._largest_dense_copy(*linears)
        if setup.on_cpu and len(linears) > 1:  # A CPU may hold a matmul's result before it adds that to dx.
            in_matmul += input_bytes
        return 2 * input_bytes + max(in_dropout, in_matmul)

    def _norm_workspace(self, width: int) -> int:
        if not self.setup.has_temporaries:
            return self._bytes(width)
        copies = 3 if self.setup.computes_in_16_bits else 2
        return self._float32_bytes(copies * width)

    def _largest_dense_copy(self, *linears: LinearSpec) -> int:
        return max((self.setup.dense_copy_bytes(linear) for linear in linears), default=0)

    def _total_rank(self, *linears: LinearSpec) -> int:
        """Return the summed ranks of the adapters on these matrices, which is the width of their u."""
        return sum(self.layer.ranks[linear] for linear in linears)

    def _bytes(self, width: int) -> int:
        """Return the size of a tensor of shape (tokens, width) in the compute dtype."""
        return self.tokens * width * self.setup.element_size

    def _float32_bytes(self, width: int) -> int:
        return self.tokens * width * FLOAT32
