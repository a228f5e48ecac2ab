"""Models that are known by name, so that they can be planned offline and without access to them."""

from typing import Any, Literal, NamedTuple

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PresetName = Literal[
    "LLAMA_3_70B_INSTRUCT",
    "LLAMA_3_1_8B",
    "LLAMA_3_2_1B",
    "LLAMA_3_2_3B",
    "QWEN_2_5_CODER_32B",
    "QWEN_2_5_7B",
    "QWEN_3_8B",
    "MISTRAL_7B_V0_3",
    "GEMMA_2_9B",
    "SMOLLM2_135M_INSTRUCT",
]

SIZE_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "max_position_embeddings"),
)


class Preset(NamedTuple):
    hub_id: str
    architecture: str
    sizes: tuple[int, ...]
    tied: bool = False

    def config(self) -> dict[str, Any]:
        """The part of the model's config.json that decides its memory."""
        config = {"model_type": self.architecture, "tie_word_embeddings": self.tied, "dtype": "bfloat16"}
        capped = {"attn_logit_softcapping": 50.0} if self.architecture == "gemma2" else {}
        return config | capped | dict(zip(SIZE_KEYS, self.sizes, strict=True))


PRESETS = {
    "LLAMA_3_70B_INSTRUCT": Preset(
        "meta-llama/Meta-Llama-3-70B-Instruct", "llama", (80, 8192, 28672, 64, 8, 128, 128256, 8192)
    ),
    "LLAMA_3_1_8B": Preset("meta-llama/Llama-3.1-8B", "llama", (32, 4096, 14336, 32, 8, 128, 128256, 131072)),
    "LLAMA_3_2_1B": Preset("meta-llama/Llama-3.2-1B", "llama", (16, 2048, 8192, 32, 8, 64, 128256, 131072), tied=True),
    "LLAMA_3_2_3B": Preset("meta-llama/Llama-3.2-3B", "llama", (28, 3072, 8192, 24, 8, 128, 128256, 131072), tied=True),
    "QWEN_2_5_CODER_32B": Preset("Qwen/Qwen2.5-Coder-32B", "qwen2", (64, 5120, 27648, 40, 8, 128, 152064, 32768)),
    "QWEN_2_5_7B": Preset("Qwen/Qwen2.5-7B", "qwen2", (28, 3584, 18944, 28, 4, 128, 152064, 131072)),
    "QWEN_3_8B": Preset("Qwen/Qwen3-8B", "qwen3", (36, 4096, 12288, 32, 8, 128, 151936, 40960)),
    "MISTRAL_7B_V0_3": Preset("mistralai/Mistral-7B-v0.3", "mistral", (32, 4096, 14336, 32, 8, 128, 32768, 32768)),
    "GEMMA_2_9B": Preset("google/gemma-2-9b", "gemma2", (42, 3584, 14336, 16, 8, 256, 256000, 8192), tied=True),
    "SMOLLM2_135M_INSTRUCT": Preset(DEFAULT_MODEL, "llama", (30, 576, 1536, 9, 3, 64, 49152, 8192), tied=True),
}


def find_preset(name: str) -> Preset | None:
    """By its name or its Hub id, in any case."""
    return next((each for key, each in PRESETS.items() if name.lower() in (key.lower(), each.hub_id.lower())), None)
