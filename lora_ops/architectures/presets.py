"""Lists the models that mlkit knows by name, so that they can be planned offline and without access to them.

Each preset holds the part of its published config.json that decides its memory.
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
    "QWEN_3_5_9B",
    "QWEN_3_5_27B",
    "MISTRAL_7B_V0_3",
    "GEMMA_2_9B",
    "GEMMA_3_4B",
    "GEMMA_4_26B_A4B",
    "GPT_OSS_20B",
    "SMOLLM2_135M_INSTRUCT",
]

SIZE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
)
"""These keys of a config give a model's sizes. Every preset has all of them."""


class Preset(NamedTuple):
    """Holds a model's id on the Hugging Face Hub, and its config."""

    hub_id: str
    config: dict[str, Any]


def _config(model_type: str, **values: Any) -> dict[str, Any]:
    """Return a language model's config, with the values that most presets have filled in."""
    defaults = {
        "model_type": model_type,
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    return defaults | values


def _multimodal(model_type: str, text_config: dict[str, Any]) -> dict[str, Any]:
    return {"model_type": model_type, "dtype": "bfloat16", "text_config": text_config}


def _layer_types(layers: int, full_every: int, others: str = "sliding_attention") -> list[str]:
    """Return the type of each layer, in a model where the last of every `full_every` layers has full attention."""
    return ["full_attention" if number % full_every == 0 else others for number in range(1, layers + 1)]


_LLAMA_3_70B_INSTRUCT = _config(
    "llama",
    num_hidden_layers=80,
    hidden_size=8192,
    intermediate_size=28672,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=128256,
    max_position_embeddings=8192,
)
_LLAMA_3_1_8B = _config(
    "llama",
    num_hidden_layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=128256,
    max_position_embeddings=131072,
)
_LLAMA_3_2_1B = _config(
    "llama",
    num_hidden_layers=16,
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=64,
    vocab_size=128256,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)
_LLAMA_3_2_3B = _config(
    "llama",
    num_hidden_layers=28,
    hidden_size=3072,
    intermediate_size=8192,
    num_attention_heads=24,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=128256,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)
_QWEN_2_5_CODER_32B = _config(
    "qwen2",
    num_hidden_layers=64,
    hidden_size=5120,
    intermediate_size=27648,
    num_attention_heads=40,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=152064,
    max_position_embeddings=32768,
)
_QWEN_2_5_7B = _config(
    "qwen2",
    num_hidden_layers=28,
    hidden_size=3584,
    intermediate_size=18944,
    num_attention_heads=28,
    num_key_value_heads=4,
    head_dim=128,
    vocab_size=152064,
    max_position_embeddings=131072,
)
_QWEN_3_8B = _config(
    "qwen3",
    num_hidden_layers=36,
    hidden_size=4096,
    intermediate_size=12288,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=151936,
    max_position_embeddings=40960,
)
_QWEN_3_30B_A3B = _config(
    "qwen3_moe",
    num_hidden_layers=48,
    hidden_size=2048,
    intermediate_size=6144,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    vocab_size=151936,
    max_position_embeddings=40960,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)
_QWEN_3_5_9B = _config(
    "qwen3_5_text",
    num_hidden_layers=32,
    hidden_size=4096,
    intermediate_size=12288,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=256,
    vocab_size=248320,
    max_position_embeddings=262144,
    layer_types=_layer_types(32, full_every=4, others="linear_attention"),
    rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
)
_QWEN_3_5_27B = _config(
    "qwen3_5_text",
    num_hidden_layers=64,
    hidden_size=5120,
    intermediate_size=17408,
    num_attention_heads=24,
    num_key_value_heads=4,
    head_dim=256,
    vocab_size=248320,
    max_position_embeddings=262144,
    layer_types=_layer_types(64, full_every=4, others="linear_attention"),
    rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
)
_MISTRAL_7B_V0_3 = _config(
    "mistral",
    num_hidden_layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=32768,
    max_position_embeddings=32768,
    sliding_window=None,
)
_GEMMA_2_9B = _config(
    "gemma2",
    num_hidden_layers=42,
    hidden_size=3584,
    intermediate_size=14336,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=256,
    vocab_size=256000,
    max_position_embeddings=8192,
    hidden_act="gelu_pytorch_tanh",
    tie_word_embeddings=True,
    layer_types=_layer_types(42, full_every=2),
    sliding_window=4096,
    query_pre_attn_scalar=256,
    attn_logit_softcapping=50.0,
    final_logit_softcapping=30.0,
)
_GEMMA_3_4B = _config(
    "gemma3_text",
    num_hidden_layers=34,
    hidden_size=2560,
    intermediate_size=10240,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    vocab_size=262208,
    max_position_embeddings=131072,
    hidden_act="gelu_pytorch_tanh",
    tie_word_embeddings=True,
    layer_types=_layer_types(34, full_every=6),
    sliding_window=1024,
    query_pre_attn_scalar=256,
    final_logit_softcapping=None,
)
_GEMMA_4_26B_A4B = _config(
    "gemma4_text",
    num_hidden_layers=30,
    hidden_size=2816,
    intermediate_size=2112,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=256,
    vocab_size=262144,
    max_position_embeddings=262144,
    hidden_act="gelu_pytorch_tanh",
    tie_word_embeddings=True,
    layer_types=_layer_types(30, full_every=6),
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
_GPT_OSS_20B = _config(
    "gpt_oss",
    num_hidden_layers=24,
    hidden_size=2880,
    intermediate_size=2880,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    vocab_size=201088,
    max_position_embeddings=131072,
    layer_types=_layer_types(24, full_every=2),
    sliding_window=128,
    attention_bias=True,
    num_local_experts=32,
    num_experts_per_tok=4,
)
_SMOLLM2_135M_INSTRUCT = _config(
    "llama",
    num_hidden_layers=30,
    hidden_size=576,
    intermediate_size=1536,
    num_attention_heads=9,
    num_key_value_heads=3,
    head_dim=64,
    vocab_size=49152,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)

PRESETS = {
    "LLAMA_3_70B_INSTRUCT": Preset("meta-llama/Meta-Llama-3-70B-Instruct", _LLAMA_3_70B_INSTRUCT),
    "LLAMA_3_1_8B": Preset("meta-llama/Llama-3.1-8B", _LLAMA_3_1_8B),
    "LLAMA_3_2_1B": Preset("meta-llama/Llama-3.2-1B", _LLAMA_3_2_1B),
    "LLAMA_3_2_3B": Preset("meta-llama/Llama-3.2-3B", _LLAMA_3_2_3B),
    "QWEN_2_5_CODER_32B": Preset("Qwen/Qwen2.5-Coder-32B", _QWEN_2_5_CODER_32B),
    "QWEN_2_5_7B": Preset("Qwen/Qwen2.5-7B", _QWEN_2_5_7B),
    "QWEN_3_8B": Preset("Qwen/Qwen3-8B", _QWEN_3_8B),
    "QWEN_3_30B_A3B": Preset("Qwen/Qwen3-30B-A3B", _QWEN_3_30B_A3B),
    "QWEN_3_5_9B": Preset("Qwen/Qwen3.5-9B", _multimodal("qwen3_5", _QWEN_3_5_9B)),
    "QWEN_3_5_27B": Preset("Qwen/Qwen3.5-27B", _multimodal("qwen3_5", _QWEN_3_5_27B)),
    "MISTRAL_7B_V0_3": Preset("mistralai/Mistral-7B-v0.3", _MISTRAL_7B_V0_3),
    "GEMMA_2_9B": Preset("google/gemma-2-9b", _GEMMA_2_9B),
    "GEMMA_3_4B": Preset("google/gemma-3-4b-it", _multimodal("gemma3", _GEMMA_3_4B)),
    "GEMMA_4_26B_A4B": Preset("google/gemma-4-26B-A4B", _multimodal("gemma4", _GEMMA_4_26B_A4B)),
    "GPT_OSS_20B": Preset("openai/gpt-oss-20b", _GPT_OSS_20B),
    "SMOLLM2_135M_INSTRUCT": Preset(DEFAULT_MODEL, _SMOLLM2_135M_INSTRUCT),
}


def find_preset(name: str) -> Preset | None:
    """Return the preset that has this name or Hub id, in upper or lower case, or None if there is none."""
    for preset_name, preset in PRESETS.items():
        if name.lower() in (preset_name.lower(), preset.hub_id.lower()):
            return preset
    return None
