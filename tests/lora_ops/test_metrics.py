import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from lora_ops.data.parsing import Call, Reply
from lora_ops.evaluation.metrics import score

REPLIES = ["The cat sat on the mat today.", "It rains a lot in Bergen, they say!", "Nobody knows what it costs."]
REFERENCES = [["The cat sat on a mat today.", "A cat was on the mat"], ["It rains a lot in Oslo."], ["Who knows?"]]


def scored(name, replies, references):
    def reply(each):
        return Reply(each) if isinstance(each, str) else Reply("", each)

    return score(name, list(map(reply, replies)), [list(map(reply, own)) for own in references])


def test_the_libraries_give_the_same_scores():
    streams = [[own[0] for own in REFERENCES], [REFERENCES[0][1], None, None]]
    rouge = [
        RougeScorer(["rougeL"]).score_multi(*pair)["rougeL"].fmeasure for pair in zip(REFERENCES, REPLIES, strict=True)
    ]
    expected = {
        "bleu": sacrebleu.corpus_bleu(REPLIES, streams).score,
        "chrf": sacrebleu.corpus_chrf(REPLIES, streams).score,
    }
    for name, value in (expected | {"rouge_l": sum(rouge) / 3}).items():
        found = scored(name, REPLIES, REFERENCES)
        assert (found.value, found.low < value < found.high) == (pytest.approx(value), True)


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
def test_one_reply(name, reply, reference, value):
    assert scored(name, [reply], [[reference]]).value == value


def test_a_share_has_wilsons_interval():
    assert scored("exact_match", ["a"] * 8 + ["b"] * 2, [["a"]] * 10) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
