"""Models that are known by name, so that they can be planned offline and without access to them.

Each holds the part of its published config.json that decides its memory.
"""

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
    "QWEN_3_30B_A3B",
    "QWEN_3_5_27B",
    "MISTRAL_7B_V0_3",
    "GEMMA_2_9B",
    "GEMMA_3_4B",
    "GEMMA_4_26B_A4B",
    "GPT_OSS_20B",
    "SMOLLM2_135M_INSTRUCT",
]

SIZE_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "max_position_embeddings"),
)


class Preset(NamedTuple):
    hub_id: str
    config: dict[str, Any]


def _config(model_type: str, *sizes: int, tied: bool = False, **others: Any) -> dict[str, Any]:
    usual = {"model_type": model_type, "dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6}
    return usual | dict(zip(SIZE_KEYS, sizes, strict=True)) | {"tie_word_embeddings": tied} | others


def _multimodal(model_type: str, text: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": model_type, "dtype": "bfloat16", "text_config": text}


def _layer_types(layers: int, full_every: int, others: str = "sliding_attention") -> list[str]:
    return [others if number % full_every else "full_attention" for number in range(1, layers + 1)]


_GEMMA: dict[str, Any] = {"tied": True, "hidden_act": "gelu_pytorch_tanh"}
_GEMMA_2_9B = _config(
    *("gemma2", 42, 3584, 14336, 16, 8, 256, 256000, 8192),
    **_GEMMA,
    layer_types=_layer_types(42, 2),
    sliding_window=4096,
    query_pre_attn_scalar=256,
    attn_logit_softcapping=50.0,
    final_logit_softcapping=30.0,
)
_GEMMA_3_4B = _config(
    *("gemma3_text", 34, 2560, 10240, 8, 4, 256, 262208, 131072),
    **_GEMMA,
    layer_types=_layer_types(34, 6),
    sliding_window=1024,
    query_pre_attn_scalar=256,
    final_logit_softcapping=None,
)
_GEMMA_4_26B_A4B = _config(
    *("gemma4_text", 30, 2816, 2112, 16, 8, 256, 262144, 262144),
    **_GEMMA,
    layer_types=_layer_types(30, 6),
    sliding_window=1024,
    per_layer_config={index: {"head_dim": 512, "num_key_value_heads": 2} for index in range(5, 30, 6)},
    attention_k_eq_v=True,
    hidden_size_per_layer_input=0,
    final_logit_softcapping=30.0,
    enable_moe_block=True,
    num_experts=128,
    top_k_experts=8,
    moe_intermediate_size=704,
)
_QWEN_3_30B_A3B = _config(
    *("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, 40960),
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)
_QWEN_3_5_27B = _config(
    *("qwen3_5_text", 64, 5120, 17408, 24, 4, 256, 248320, 262144),
    layer_types=_layer_types(64, 4, "linear_attention"),
    rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
)
_GPT_OSS_20B = _config(
    *("gpt_oss", 24, 2880, 2880, 64, 8, 64, 201088, 131072),
    layer_types=_layer_types(24, 2),
    sliding_window=128,
    attention_bias=True,
    num_local_experts=32,
    num_experts_per_tok=4,
)

PRESETS = {
    "LLAMA_3_70B_INSTRUCT": Preset(
        "meta-llama/Meta-Llama-3-70B-Instruct", _config("llama", 80, 8192, 28672, 64, 8, 128, 128256, 8192)
    ),
    "LLAMA_3_1_8B": Preset("meta-llama/Llama-3.1-8B", _config("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072)),
    "LLAMA_3_2_1B": Preset(
        "meta-llama/Llama-3.2-1B", _config("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072, tied=True)
    ),
    "LLAMA_3_2_3B": Preset(
        "meta-llama/Llama-3.2-3B", _config("llama", 28, 3072, 8192, 24, 8, 128, 128256, 131072, tied=True)
    ),
    "QWEN_2_5_CODER_32B": Preset(
        "Qwen/Qwen2.5-Coder-32B", _config("qwen2", 64, 5120, 27648, 40, 8, 128, 152064, 32768)
    ),
    "QWEN_2_5_7B": Preset("Qwen/Qwen2.5-7B", _config("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 131072)),
    "QWEN_3_8B": Preset("Qwen/Qwen3-8B", _config("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960)),
    "QWEN_3_30B_A3B": Preset("Qwen/Qwen3-30B-A3B", _QWEN_3_30B_A3B),
    "QWEN_3_5_27B": Preset("Qwen/Qwen3.5-27B", _multimodal("qwen3_5", _QWEN_3_5_27B)),
    "MISTRAL_7B_V0_3": Preset(
        "mistralai/Mistral-7B-v0.3", _config("mistral", 32, 4096, 14336, 32, 8, 128, 32768, 32768, sliding_window=None)
    ),
    "GEMMA_2_9B": Preset("google/gemma-2-9b", _GEMMA_2_9B),
    "GEMMA_3_4B": Preset("google/gemma-3-4b-it", _multimodal("gemma3", _GEMMA_3_4B)),
    "GEMMA_4_26B_A4B": Preset("google/gemma-4-26B-A4B", _multimodal("gemma4", _GEMMA_4_26B_A4B)),
    "GPT_OSS_20B": Preset("openai/gpt-oss-20b", _GPT_OSS_20B),
    "SMOLLM2_135M_INSTRUCT": Preset(DEFAULT_MODEL, _config("llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, tied=True)),
}


def find_preset(name: str) -> Preset | None:
    """By its name or its Hub id, in any case."""
    return next((each for key, each in PRESETS.items() if name.lower() in (key.lower(), each.hub_id.lower())), None)
