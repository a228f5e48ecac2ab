"""A reply that is streamed a token at a time has the text of the whole, and each token costs the same."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from lora_ops.chat.parsing import ReplyParser
from lora_ops.chat.reply_stream import IncrementalDecoder
from session_ops.backends.interface import ReplyText
from tests.tokenizer import byte_tokenizer

TOKENIZER = byte_tokenizer()
PARSER = ReplyParser(TOKENIZER)


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@given(st.lists(st.integers(3, 258), max_size=80))
def test_any_bytes_are_decoded_as_they_are_together(token_ids):
    token_ids += encode(".")
    decoder = IncrementalDecoder(TOKENIZER)
    assert "".join(map(decoder.add, token_ids)) == TOKENIZER.decode(token_ids)


def test_a_space_that_the_first_token_loses_is_kept_in_later_ones():
    backend = Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1, "s": 2}, "s"))
    backend.decoder = decoders.Metaspace()
    decoder = IncrementalDecoder(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert list(map(decoder.add, [0, 1, 2, 1])) == ["Hello", " world", "s", " world"]


@pytest.mark.parametrize(
    "token_ids",
    [encode("word 語 " * 300), encode("<think>" + "hm " * 900), encode("語")[:1] * 2000],
    ids=["text", "reasoning", "invalid bytes"],
)
def test_a_long_reply_is_never_held_whole(token_ids, monkeypatch):
    stream = ReplyParser(TOKENIZER).stream(encode("Hi"), tools=[])
    decode = TOKENIZER.decode
    decoded_lengths = []
    monkeypatch.setattr(TOKENIZER, "decode", lambda ids: decoded_lengths.append(len(ids)) or decode(ids))
    for token_id in token_ids:
        stream.add(token_id)
        assert len(stream._pending) < 20
    assert max(decoded_lengths) < 40


@given(st.lists(st.text("ab", max_size=3), max_size=12), st.lists(st.text("ab", min_size=3, max_size=4), max_size=1))
def test_text_is_cut_at_a_stop_string_wherever_its_pieces_end(pieces, stops):
    streamed = []
    text = ReplyText(stops, streamed.append)
    for piece in pieces:
        text.add(piece)
    whole = "".join(pieces)
    text.grow_to(whole)
    text.finish()
    assert text.text == (whole.partition(stops[0])[0] if stops else whole)
    assert "".join(streamed) == text.text
    assert text.stopped == any(stop in whole for stop in stops)


@given(st.lists(st.sampled_from(["<think>", "</think>", "</th", "<", " ", "\n", "a", "ü"]), max_size=10), st.booleans())
def test_streamed_reasoning_is_the_start_of_the_parsed_reasoning(pieces, prompt_opens):
    prompt = encode("<think>" if prompt_opens else "Hi")
    token_ids = encode("".join(pieces))
    stream = PARSER.stream(prompt, tools=None)
    streamed = ""
    for token_id in token_ids:
        stream.add(token_id)
        streamed += stream.take_reasoning()
    parsed = PARSER.parse(prompt, token_ids, tools=None)
    assert parsed.reasoning.startswith(streamed)
    if "</think>" in pieces:
        assert streamed == parsed.reasoning
