"""Tiny vision-language models with their processors, images for them, and what plain transformers makes of both."""

import base64
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from peft import PeftModel
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from lora_ops.loading.image_processor import _pixtral_processor_class
from tests.models import FAMILIES, VISION, tiny_config
from tests.tokenizer import byte_tokenizer, favour_ascii

FUSED = ["idefics3", "smolvlm", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "mistral3"]
GENERAL = ["llava", "qwen3_vl"]
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_SMOL_TOKENS = {"image_token": "<image>", "fake": "<fake_token_around_image>", "end": "<end_of_utterance>"}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"num_position_embeddings": 16}
_TOWER = VISION | {"image_size": 16, "patch_size": 4}


def _smol(name):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    config = {"vision_config": _TOWER, "scale_factor": 2}
    return (
        "llama",
        _SMOL_TOKENS,
        "<image>",
        config,
        f"{name}ImageProcessor",
        sizes,
        f"{name}Processor",
        {"image_seq_len": 4},
    )


def _qwen(text_family, **tower):
    sizes = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    mark = "<|vision_start|><|image_pad|><|vision_end|>"
    config = {"vision_config": _QWEN_TOWER | tower}
    return text_family, _QWEN_TOKENS, mark, config, "Qwen2VLImageProcessor", sizes, "Qwen3VLProcessor", {}


_RECIPES = {
    "idefics3": _smol("Idefics3"),
    "smolvlm": _smol("SmolVLM"),
    "qwen3_5": _qwen("qwen3_5_text"),
    "qwen3_5_moe": _qwen("qwen3_5_moe_text"),
    "qwen3_vl": _qwen("qwen3_vl_text", deepstack_visual_indexes=[0]),
    "gemma3": (
        *("gemma3_text", _GEMMA_TOKENS, "<start_of_image>", {"vision_config": _TOWER, "mm_tokens_per_image": 16}),
        *("Gemma3ImageProcessor", {"size": {"height": 16, "width": 16}}, "Gemma3Processor", {"image_seq_length": 16}),
    ),
    "gemma4": (
        *(
            "gemma4_text",
            _GEMMA_TOKENS | {"video": "<|video|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
            "<image_soft_token>",
        ),
        {"vision_config": _TOWER | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 128}},
        *("Gemma4ImageProcessor", {"patch_size": 4, "max_soft_tokens": 70}, "Gemma4Processor", {}),
    ),
    "mistral3": (
        *("ministral3", {"image_token": "[IMG]", "row": "[IMG_BREAK]", "end": "[IMG_END]"}, "[IMG]"),
        {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 64}},
        *("PixtralImageProcessor", {"patch_size": 4, "size": {"longest_edge": 64}}),
        *("PixtralProcessor", {"patch_size": 4, "spatial_merge_size": 2}),
    ),
    "llava": (
        *("llama", {"image_token": "<image>"}, "<image>"),
        {"vision_config": _TOWER | {"model_type": "clip_vision_model"}, "vision_feature_layer": -1},
        *("CLIPImageProcessor", {"size": {"shortest_edge": 16}, "crop_size": 16}, "LlavaProcessor"),
        {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    ),
}
"""Each has the language model's family, the special tokens, what the template writes for an image, the rest of the
config, and then the class and the settings of the image processor and of the whole processor."""


def _template(mark):
    """Return ChatML for messages whose content is a text or a list of parts."""
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}" + mark + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        "<|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    )


def save_vision_model(folder, model_type, family=None, **text_overrides):
    """Save a model with random weights, its tokenizer and the files of its processor."""
    usual_family, tokens, mark, config, image_class, image_settings, processor_class, settings = _RECIPES[model_type]
    family = family or usual_family
    tokenizer = byte_tokenizer(_template(mark), special=("<|im_start|>", "<|im_end|>", *tokens.values()))
    tokenizer.save_pretrained(folder)
    named = {name: token for name, token in tokens.items() if name.endswith("_token")}
    _update_json(Path(folder, "tokenizer_config.json"), extra_special_tokens=named)
    _update_json(Path(folder, "preprocessor_config.json"), image_processor_type=image_class, **image_settings)
    _update_json(Path(folder, "processor_config.json"), processor_class=processor_class, **settings)

    options = FAMILIES.get(family, {}) | {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    if model_type == "gemma4":
        options |= {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": len(tokenizer)}
    text = tiny_config(family, **options | text_overrides)
    if "qwen" in model_type:
        pairs = int(text.head_dim * text.rope_parameters.get("partial_rotary_factor", 1)) // 2
        text.rope_parameters |= {"mrope_section": [pairs - 2, 1, 1], "mrope_interleaved": True, "rope_theta": 10.0}
        config = {"vision_config": config["vision_config"] | {"out_hidden_size": text.hidden_size}}
    config = AutoConfig.for_model(model_type, text_config=text.to_dict(), **json.loads(json.dumps(config)))
    config.image_token_id = tokenizer.convert_tokens_to_ids(tokens["image_token"])
    config.tie_word_embeddings = getattr(text, "tie_word_embeddings", False)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith(("weight", "scale"))
        torch.nn.init.normal_(parameter, mean=1.0 if is_scale else 0.0, std=0.2)
    favour_ascii(model, tokenizer)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    model.save_pretrained(folder)
    return folder


def _update_json(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def save_image(path, size=(24, 16), seed=0):
    """Save random pixels, and return the path as a string."""
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return str(path)


def data_uri(path):
    return "data:image/png;base64," + base64.b64encode(Path(path).read_bytes()).decode()


def reply(text):
    return {"role": "assistant", "content": text}


def asked(text, *paths):
    """Return a user's message with these images before its text, in Unsloth's layout."""
    return {
        "role": "user",
        "content": [*({"type": "image", "image": path} for path in paths), {"type": "text", "text": text}],
    }


def load_processor(folder):
    """Return transformers' own processor, without the parts for video and audio, which need further libraries."""
    is_pixtral = "Pixtral" in Path(folder, "processor_config.json").read_text()
    loader = _pixtral_processor_class() if is_pixtral else transformers.AutoProcessor
    with (
        patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"),
        patch("transformers.models.smolvlm.processing_smolvlm.num2words", "absent"),
    ):
        return loader.from_pretrained(folder, video_processor="absent", feature_extractor="absent")


def processed(processor, messages, add_generation_prompt):
    """Return the model's inputs for a chat."""
    tokenizer = processor.tokenizer
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    images = [Image.open(part["image"]) for part in parts if part["type"] == "image"]
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


class Reference:
    """Runs chats through transformers' own processor, vision tower and language model, with PEFT's adapter."""

    def __init__(self, folder, adapter=None, dtype=torch.float32):
        has_own = adapter and Path(adapter, "preprocessor_config.json").exists()
        self.processor = load_processor(adapter if has_own else folder)
        options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
        self.model = AutoModelForImageTextToText.from_pretrained(folder, **options)
        if adapter:
            self.model = PeftModel.from_pretrained(self.model, adapter, is_trainable=True).to(dtype).eval()

    def inputs(self, messages, add_generation_prompt):
        return processed(self.processor, messages, add_generation_prompt).to(self.model.dtype)

    def reply_log_probs(self, messages):
        """Return the log-probability of each token of the last message, up to its stop token."""
        start = self.inputs(messages[:-1], add_generation_prompt=True)["input_ids"].shape[1]
        inputs = self.inputs(messages, add_generation_prompt=False)
        token_ids = inputs["input_ids"][0, start:-1]
        log_probs = self.model(**inputs, use_cache=False).logits[0, start - 1 : -2].log_softmax(1)
        return log_probs.gather(1, token_ids[:, None])[:, 0]

    @torch.no_grad()
    def greedy_reply(self, messages, max_tokens):
        inputs = self.inputs(messages, add_generation_prompt=True)
        output = self.model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return self.processor.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
