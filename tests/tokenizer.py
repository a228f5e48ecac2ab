"""Builds a tokenizer with a token for each byte, which needs no download."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
VOCABULARY = 261
"""The default tokenizer has this many tokens: 256 bytes, <unk>, BOS, EOS and ChatML's two."""


def byte_tokenizer(template=CHATML, special=("<|im_start|>", "<|im_end|>"), eos="</s>"):
    """Return a tokenizer with this chat template. It adds BOS when asked for special tokens, and pads with EOS."""
    tokens = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *special])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template
    )


def favour_ascii(model, tokenizer):
    """Make a model avoid the bytes that all decode to one character, which would make different replies look alike."""
    not_ascii = [token_id for token_id in range(len(tokenizer)) if not tokenizer.decode([token_id]).isascii()]
    model.get_output_embeddings().weight.data[not_ascii] *= 0.1
