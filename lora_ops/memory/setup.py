"""All that decides a run's memory besides the batch, and the memory that stays taken from step to step."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lora_ops.memory.shape import Shape, Sides

FLOAT32 = 4
TRAINING_COPIES = 3
"""A trainable parameter also has a gradient and AdamW's two moments."""
NF4_SCALE_BYTES = 1 / 64 + FLOAT32 / (64 * 256)
"""Per weight: an 8-bit scale for each 64, and a float32 scale for each 256 of those."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    shape: Shape
    device: str
    """cpu or cuda."""
    ranks: Mapping[str, int]
    """By projection; zero where there is no adapter."""
    dropout: bool
    element_size: int
    """Of the activations and the products."""
    weight_size: int
    """Of the frozen weights that are not quantised."""
    quantized: bool = False
    shards: int = 1
    threads: int = 1

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def adapted(self) -> dict[str, Sides]:
        return {name: sides for name, sides in self.shape.projections.items() if self.ranks[name]}

    @property
    def layer_adapter_parameters(self) -> int:
        return sum(self.ranks[name] * sum(sides) for name, sides in self.adapted.items())

    @property
    def trainable_parameters(self) -> int:
        return self.shape.layers * self.layer_adapter_parameters

    @property
    def layer_packed_parameters(self) -> int:
        """Those of a layer's that are in 4 bits. bitsandbytes leaves the experts of a mixture alone."""
        shape = self.shape
        packed = shape.projections if shape.experts == 1 else shape.attention
        return self.quantized * sum(inputs * outputs for inputs, outputs in packed.values())

    @property
    def layer_bytes(self) -> float:
        """A layer's matrices, as they are held."""
        packed = self.layer_packed_parameters
        return packed / 2 + (self.shape.layer_matrix_parameters - packed) * self.weight_size

    @property
    def weight_bytes(self) -> int:
        """Only the layers' matrices are quantised and sharded."""
        layers = self.shape.layers
        others = (self.shape.parameters - layers * self.shape.layer_matrix_parameters) * self.weight_size
        return round(
            others + layers * (self.layer_packed_parameters * NF4_SCALE_BYTES + self.layer_bytes / self.shards)
        )

    @property
    def adapter_bytes(self) -> int:
        return self.trainable_parameters * FLOAT32

    @property
    def optimizer_bytes(self) -> int:
        return TRAINING_COPIES * self.adapter_bytes

    @property
    def resident_bytes(self) -> int:
        return self.weight_bytes + self.adapter_bytes + self.optimizer_bytes

    def dense_copy_bytes(self, sides: Sides) -> int:
        """What it takes to bring one matrix into the products' type."""
        widens = self.weight_size != self.element_size
        return sides.inputs * sides.outputs * (self.quantized * self.weight_size + widens * self.element_size)


def names_match(target: str, name: str) -> bool:
    """Whether a target means the projection `name`; either may be spelled with more of its path."""
    return f".{name}".endswith(f".{target}") or target.endswith(f".{name}")


def ranks_of(shape: Shape, targets: Iterable[str] | None, rank: int) -> dict[str, int]:
    """Without targets, every projection is adapted."""
    return {
        name: rank * (targets is None or any(names_match(target, name) for target in targets))
        for name in shape.projections
    }
