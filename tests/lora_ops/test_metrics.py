"""Tests the scores of generated replies, against the scoring libraries and in many scripts."""

import random
import unicodedata

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from lora_ops.chat.call_syntax import Call
from lora_ops.chat.parsing import ParsedReply
from tests.lora_ops.scoring import score
from tests.workspace import chat, write_jsonl

REPLIES = ["The cat sat on the mat today.", "It rains a lot in Bergen, they say!", "Nobody knows what it costs."]
REFERENCES = [["The cat sat on a mat today.", "A cat was on the mat"], ["It rains a lot in Oslo."], ["Who knows?"]]


def as_reply(text_or_calls):
    if isinstance(text_or_calls, str):
        return ParsedReply(text_or_calls)
    return ParsedReply("", text_or_calls)


def scored(name, replies, references):
    """Return a metric's score. Each reply or reference is either a text or a list of tool calls."""
    parsed_replies = [as_reply(reply) for reply in replies]
    parsed_references = []
    for own_references in references:
        parsed_references.append([as_reply(reference) for reference in own_references])
    return score(name, parsed_replies, parsed_references)


def test_the_libraries_give_the_same_scores():
    first_references = [references[0] for references in REFERENCES]
    second_references = [REFERENCES[0][1], None, None]
    streams = [first_references, second_references]
    scorer = RougeScorer(["rougeL"])
    rouge = [scorer.score_multi(*pair)["rougeL"].fmeasure for pair in zip(REFERENCES, REPLIES, strict=True)]
    expected = {
        "bleu": sacrebleu.corpus_bleu(REPLIES, streams).score,
        "chrf": sacrebleu.corpus_chrf(REPLIES, streams).score,
        "rouge_l": sum(rouge) / len(rouge),
    }
    for name, value in expected.items():
        found = scored(name, REPLIES, REFERENCES)
        assert found.value == pytest.approx(value)
        assert found.low < value < found.high


@pytest.mark.parametrize(
    "text", ["今天天气很好我们去公园吧", "Сегодня очень хорошая погода у нас", "आज मौसम बहुत अच्छा है यहाँ"]
)
@pytest.mark.parametrize(("name", "best"), [("bleu", 100), ("rouge_l", 1)])
def test_every_script_is_scored(text, name, best):
    assert scored(name, [text], [[text]]).value == pytest.approx(best)
    assert 0 < scored(name, [text[: len(text) * 4 // 5]], [[text]]).value < best


@pytest.mark.parametrize(
    ("name", "reply", "reference", "value"),
    [
        ("exact_match", " yes\n", "yes", 1),
        ("exact_match", "Yes", "yes", 0),
        ("exact_match", [Call("a", {})], [Call("b", {})], 0),
        ("last_number", "3 boxes cost $1,250.00.", "#### 1250", 1),
        ("last_number", "It is -5", "5", 0),
        ("last_number", "Pages 3-5", "5", 1),
        ("last_number", "It is .5", "0.5", 1),
        ("last_number", "No idea", "5", 0),
        ("valid_json", '{"a": [1]}', "", 1),
        ("valid_json", '{"a": NaN}', "", 0),
        ("valid_json", "```json\n{}\n```", "", 0),
        ("tool_call", [Call("a", {"x": 1.0, "y": 2}), Call("b", {})], [Call("b", {}), Call("a", {"y": 2, "x": 1})], 1),
        ("tool_call", [Call("a", {"x": True})], [Call("a", {"x": 1})], 0),
        ("tool_call", [Call("a", {})], "No call is needed.", 0),
        ("tool_call", "Any text", "No call is needed.", 1),
    ],
)
def test_a_single_reply_scores_0_or_1(name, reply, reference, value):
    assert scored(name, [reply], [[reference]]).value == value


def test_a_fraction_has_wilsons_interval():
    assert scored("exact_match", ["a"] * 8 + ["b"] * 2, [["a"]] * 10) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)


SENTENCES = {
    "Khmer": "ថ្ងៃនេះអាកាសធាតុល្អណាស់",
    "Lao": "ມື້ນີ້ອາກາດດີຫຼາຍ",
    "Burmese": "ဒီနေ့ရာသီဥတုအရမ်းကောင်းတယ်",
    "Tibetan": "དེ་རིང་གནམ་གཤིས་ཡག་པོ་འདུག",
    "Javanese": "ꦲꦤꦕꦫꦏꦢꦠꦱꦮꦭ",
    "Amharic": "ዛሬ፡አየሩ፡በጣም፡ጥሩ፡ነው፡እዚህ",
    "rare Han": "𠀀𠀁𠀂𠀃𠀄𠀅𠀆𠀇",
    "half-width kana": "ｷｮｳﾊｲｲﾃﾝｷﾃｽ",
}


@pytest.mark.parametrize("script", SENTENCES)
@pytest.mark.parametrize(("name", "best"), [("bleu", 100), ("chrf", 100), ("rouge_l", 1)])
def test_a_script_without_spaces_earns_full_and_partial_credit(script, name, best):
    text = SENTENCES[script]
    assert scored(name, [text], [[text]]).value == pytest.approx(best)
    assert 0 < scored(name, [text[: len(text) * 4 // 5]], [[text]]).value < best


WORDS_WITH_OTHER_VOWELS = {
    "Burmese": [("ကို", "ကူ"), ("ကာ", "ကီ"), ("ကျောင်း", "ကျိုင်း")],
    "Khmer": [("កា", "កី"), ("ខ្លា", "ខ្លី")],
    "Lao": [("ດີ", "ດູ")],
    "Thai": [("ดี", "ดู"), ("กา", "กะ"), ("เก", "แก")],
    "Tibetan": [("རི", "རུ")],
    "Arabic": [("كَتَبَ", "كُتُب")],
    "Hebrew": [("סֵפֶר", "סַפָּר")],
    "Thaana": [("ދިވެހި", "ދުވަހު")],
}


@pytest.mark.parametrize("script", WORDS_WITH_OTHER_VOWELS)
def test_rouge_tells_apart_words_that_differ_in_their_vowel_signs(script):
    for reply, reference in WORDS_WITH_OTHER_VOWELS[script]:
        assert scored("rouge_l", [reply], [[reference]]).value == 0, reply


def test_rouge_takes_other_forms_of_a_word_for_the_same_word():
    pairs = [("STRASSE", "Straße"), ("İzmir", "izmir"), ("ＡＢＣ", "abc"), ("می\u200cروم", "میروم"), ("👍", "👍")]
    for reply, reference in pairs:
        assert scored("rouge_l", [reply], [[reference]]).value == 1, reply


@pytest.mark.parametrize(("name", "best"), [("exact_match", 1), ("bleu", 100), ("chrf", 100), ("rouge_l", 1)])
def test_composed_and_decomposed_letters_are_the_same_text(name, best):
    texts = ["Hôm nay thời tiết rất đẹp", "오늘 날씨가 정말 좋네요 그렇죠", "がぎぐげご"]
    decomposed = [unicodedata.normalize("NFD", text) for text in texts]
    assert scored(name, decomposed, [[text] for text in texts]).value == pytest.approx(best)


@pytest.mark.parametrize(("name", "best"), [("bleu", 100), ("chrf", 100), ("rouge_l", 1)])
def test_invisible_marks_do_not_count(name, best):
    marked = "\u200eថ្ងៃនេះ\u200bអាកាសធាតុ\u200bល្អ\u200bណាស់"
    assert scored(name, [SENTENCES["Khmer"]], [[marked]]).value == pytest.approx(best)


@pytest.mark.parametrize("chinese_rows", [1, 20])
def test_bleu_counts_each_row_in_the_units_of_its_own_script(chinese_rows):
    reply = "今天天气很好我们去公园"
    reference = "今天天气不好我们去公园"
    english_references = [references[0] for references in REFERENCES]
    spaced_replies = REPLIES + [" ".join(reply)] * chinese_rows
    spaced_references = english_references + [" ".join(reference)] * chinese_rows
    expected = sacrebleu.corpus_bleu(spaced_replies, [spaced_references])

    replies = REPLIES + [reply] * chinese_rows
    references = english_references + [reference] * chinese_rows
    found = scored("bleu", replies, [[text] for text in references])
    assert found.value == pytest.approx(expected.score)


def test_tool_calls_are_compared_by_their_exact_values():
    def value(given, expected):
        return scored("tool_call", [[Call("a", {"x": given})]], [[[Call("a", {"x": expected})]]]).value

    assert value("Mu\u0308nchen", "München") == 1
    assert value(2**53 + 1, 2**53) == 0


def test_random_english_scores_as_in_the_libraries():
    generator = random.Random(0)
    words = [*" ".join(REPLIES).split(), "don't", "e-mail", "3.5", "$1,200", "(so)", "a_b", "R&D", "x-\n", "“Hi”", "—"]

    def sentence():
        return " ".join(generator.choices(words, k=generator.randint(1, 20))).strip()

    replies = [sentence() for _ in range(100)]
    references = [reply[: len(reply) // 2] + sentence() for reply in replies]
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(references, replies, strict=True)]
    expected = {
        "bleu": sacrebleu.corpus_bleu(replies, [references]).score,
        "chrf": sacrebleu.corpus_chrf(replies, [references]).score,
        "rouge_l": sum(rouge) / len(rouge),
    }
    for name, value in expected.items():
        assert scored(name, replies, [[each] for each in references]).value == pytest.approx(value)


@pytest.mark.slow
def test_bleu_warns_where_even_perfect_replies_would_score_nothing(mlkit, model, tmp_path):
    def warnings(reference):
        data = write_jsonl(tmp_path / "rows.jsonl", [chat("Q", reference)])
        found = mlkit("optimize eval", model=model, data=data, metric="bleu", max_tokens=1).result["warnings"]
        return [warning for warning in found if "perfect replies score 0" in warning]

    assert len(warnings("你好")) == 1
    assert warnings("你好世界") == []
