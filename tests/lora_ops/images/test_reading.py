"""Images are read in each tool's layout and as a person sees them, and a bad one makes its row invalid."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow

from lora_ops.chat.dataset import DataConfig
from lora_ops.chat.loader import load_dataset
from lora_ops.data.image_tokens import KEY_BITS, MAX_IMAGE_TOKENS, image_keys, image_token_ids, keys_and_offsets
from lora_ops.data.images import Image, ImageSource
from lora_ops.loading.pretrained import find_pretrained
from mlkit_core.progress import Progress
from tests.images import asked, data_uri, save_image
from tests.workspace import save_model, spawn, write_jsonl

ANSWER = {"role": "assistant", "content": "A cat"}
BARE = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}, ANSWER]


def examples_of(model, path, **options):
    pretrained = find_pretrained(str(model))
    config = DataConfig(image_layouts=pretrained.image_layouts, **options)
    return load_dataset(str(Path(path).absolute()), config, pretrained.tokenizer, Progress()).examples


@given(st.integers(0, 2**KEY_BITS - 1), st.integers(1, MAX_IMAGE_TOKENS))
def test_an_images_ids_give_back_its_key_and_their_places(key, count):
    token_ids = image_token_ids(key, count)
    keys, offsets = keys_and_offsets(token_ids)
    assert token_ids.max() < 0
    assert set(keys) == {key}
    assert np.array_equal(offsets, np.arange(count))
    assert image_keys([5, *token_ids[:9], 6, *token_ids[:1]]) == [key, key]


def test_every_layout_gives_the_same_tokens(mlkit, model):
    Path("data").mkdir()
    cat = save_image("data/pictures/cat.png")
    openai_part = {"type": "image_url", "image_url": {"url": data_uri(cat), "detail": "high"}}
    unsloth_part = {"type": "image", "image": "pictures/cat.png", "text": ""}
    question = {"type": "text", "text": "What?"}
    rows = [
        {"messages": BARE, "images": ["pictures/cat.png"]},
        {"messages": BARE, "image": str(Path(cat).absolute())},
        {"messages": [{"role": "user", "content": [unsloth_part, question]}, ANSWER]},
        {"messages": [{"role": "user", "content": [openai_part, question]}, ANSWER], "images": []},
        {
            "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A cat"}],
            "image": "pictures/cat.png",
        },
        {"question": "What?", "answer": "A cat", "file_name": "pictures/cat.png"},
        {"question": "What?", "answer": "A cat", "image_path": "pictures\\cat.png"},
    ]
    files = [write_jsonl(Path(f"data/{index}.jsonl"), [row]) for index, row in enumerate(rows)]
    Path("data/rows.csv").write_text('prompt,completion,images\nWhat?,A cat,"[""pictures/cat.png""]"\n')
    in_arrow = [
        {"role": "user", "content": [{"type": "image", "text": None}, question]},
        ANSWER | {"content": [{"type": "text", "text": "A cat"}]},
    ]
    stored = {"messages": in_arrow, "images": [{"bytes": Path(cat).read_bytes(), "path": "gone.png"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([stored]), "data/rows.parquet")

    sequences = [examples_of(model, file)[0].sequences[0] for file in (*files, "data/rows.csv", "data/rows.parquet")]
    assert len({sequence.token_ids.tobytes() for sequence in sequences}) == 1
    assert (sequences[0].token_ids < 0).any()
    assert sequences[0].supervised_tokens == len("A cat") + 1


def saved(picture, kind, **options):
    encoded = io.BytesIO()
    picture.save(encoded, kind, **options)
    return encoded.getvalue()


def turned_by_exif(picture):
    exif = Pillow.Exif()
    exif[0x0112] = 6
    return saved(picture.transpose(Pillow.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100)


def with_clear_background(picture):
    """Make the white pixels black, and fully transparent."""
    grey = np.array(picture.convert("L"))
    return Pillow.fromarray(
        np.stack([np.where(grey == 255, 0, grey), np.where(grey == 255, 0, 255)], 2).astype(np.uint8)
    )


@pytest.mark.parametrize(
    "encode",
    [
        turned_by_exif,
        lambda picture: saved(picture.convert("CMYK"), "JPEG", quality=100),
        lambda picture: saved(picture.convert("L"), "PNG"),
        lambda picture: saved(Pillow.fromarray(np.array(picture.convert("L"), np.uint16) * 257), "PNG"),
        lambda picture: saved(with_clear_background(picture), "PNG"),
        lambda picture: saved(with_clear_background(picture).convert("RGBA"), "WEBP", lossless=True),
        lambda picture: saved(with_clear_background(picture).convert("RGBA"), "GIF"),
    ],
    ids=["EXIF", "CMYK", "grey", "16 bits", "grey with alpha", "WebP with alpha", "a transparent palette"],
)
def test_a_photo_is_read_as_a_person_sees_it(encode):
    picture = Pillow.new("RGB", (32, 16), "white")
    picture.paste((100, 100, 100), (0, 0, 8, 8))
    image = Image.read(ImageSource(content=encode(picture)), max_side=None)
    assert image.size == (32, 16)
    assert np.abs(np.array(image.pixels(), int) - np.array(picture, int)).max() <= 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"images": ["gone.png"]}, "there is no file"),
        ({"images": ["cut.png"]}, "cut.png is broken"),
        ({"images": ["rows.jsonl"]}, "not in one of the formats"),
        ({"images": ["huge.png"]}, "80,000,000 pixels"),
        ({"images": ["https://example.com/cat.png"]}, "Download it"),
        ({"images": ["data:image/png;base64,A"]}, "not valid base64"),
        ({"images": [3, "cat.png"]}, "neither a path"),
        ({"images": ["cat.png", "cat.png"]}, "mark 1 place for an image, and it has 2"),
        ({}, "mark 1 place for an image, and it has 0"),
        ({"image": "cat.png", "images": ["cat.png"]}, "Keep only one"),
        ({"messages": [asked("<image>What?", "cat.png"), ANSWER]}, "and also <image>"),
        ({"messages": [asked("\n<video>\nWhat?", "cat.png"), ANSWER]}, "placeholder <video>"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "text": "Hi"}]}, ANSWER]}, "the key text"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "index": 1}]}, ANSWER], "image": "cat.png"},
            "order",
        ),
        ({"messages": [asked("What?"), ANSWER | {"content": "<image>"}], "image": "cat.png"}, "only a user's message"),
        ({"messages": [asked("What?", "cat.png"), ANSWER], "image": "cat.png"}, "so does one of its columns"),
        ({"images": ["floats.tiff"]}, "32-bit pixels"),
        ({"messages": [asked("Draw"), asked("Here", "cat.png") | {"role": "assistant"}]}, "only a user's message"),
    ],
)
def test_a_bad_image_is_a_bad_row(mlkit, model, row, cause):
    content = Path(save_image("cat.png")).read_bytes()
    Path("cut.png").write_bytes(content[:-200])
    Pillow.new("F", (8, 8)).save("floats.tiff")
    if "huge" in str(row):
        Pillow.new("1", (9000, 9000)).save("huge.png")
    write_jsonl(Path("rows.jsonl"), [{"messages": BARE, "images": ["cat.png"]}, {"messages": BARE} | row])
    message = mlkit("optimize inspect", model=model, data="rows.jsonl").error(2)["message"]
    assert "line 2" in message
    assert cause in message
    result = mlkit("optimize inspect", model=model, data="rows.jsonl", skip_invalid=True).result
    assert result["rows"] == 1
    assert result["skipped_rows"] == 1


def test_a_model_that_would_not_see_the_image_refuses_it(mlkit, model, tmp_path):
    write_jsonl(Path("rows.jsonl"), [{"messages": [asked("What?", save_image("cat.png")), ANSWER]}])
    assert (
        "only text"
        in mlkit("optimize inspect", model=save_model(tmp_path / "text"), data="rows.jsonl").error(2)["message"]
    )
    Path("blind.jinja").write_text(
        "{% for m in messages %}{{ m.content if m.content is string else 'x' }}</s>{% endfor %}"
    )
    refusal = mlkit("optimize inspect", model=model, data="rows.jsonl", chat_template="blind.jinja").error(2)
    assert "leaves out an image" in refusal["message"]


def test_a_template_that_reads_only_parts_still_gets_plain_texts(mlkit, model):
    parts = "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    Path("parts.jinja").write_text("{% for m in messages %}" + parts + "</s>{% endfor %}")
    write_jsonl(Path("rows.jsonl"), [{"prompt": "What?", "completion": "A cat"}])
    (sample,) = mlkit("optimize inspect", model=model, data="rows.jsonl", chat_template="parts.jinja").result["samples"]
    assert [segment["text"] for segment in sample["segments"]] == ["What?</s>", "A cat</s>"]

    messages = [asked("What?", save_image("cat.png")), ANSWER | {"reasoning_content": "Whiskers"}]
    tools = [{"type": "function", "function": {"name": "look_closer", "parameters": {}}}]
    write_jsonl(Path("rows.jsonl"), [{"messages": messages, "tools": tools}])
    (sample,) = mlkit("optimize inspect", model=model, data="rows.jsonl", chat_template="parts.jinja").result["samples"]
    prompt, reply = (segment["text"] for segment in sample["segments"])
    assert "look_closer" in prompt
    assert "image tokens]" in prompt
    assert reply == "<think>\nWhiskers\n</think>\n\nA cat</s>"


def test_a_system_prompt_can_be_folded_into_a_turn_with_an_image(mlkit, model):
    parts = "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    Path("no_system.jinja").write_text("{% for m in messages if m.role != 'system' %}" + content + "</s>{% endfor %}")
    write_jsonl(Path("rows.jsonl"), [{"messages": [asked("What?", save_image("cat.png")), ANSWER]}])
    options = {"model": model, "data": "rows.jsonl", "chat_template": "no_system.jinja", "system": "Be brief."}
    prompt = mlkit("optimize inspect", **options).result["samples"][0]["segments"][0]["text"]
    assert re.fullmatch(r"Be brief\.\n\n.*image tokens\].*What\?</s>", prompt, re.DOTALL)


def test_an_image_can_be_the_whole_prompt(mlkit, model):
    cat = save_image("cat.png")
    write_jsonl(Path("chats.jsonl"), [{"messages": [asked("", cat), ANSWER]}])
    write_jsonl(Path("rows.jsonl"), [{"image": cat, "caption": "A cat"}])
    stored = {"image": {"bytes": Path(cat).read_bytes(), "path": None}, "caption": "A cat"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([stored]), "rows.parquet")
    (expected,) = examples_of(model, "chats.jsonl")[0].sequences
    for name in ("rows.jsonl", "rows.parquet"):
        (found,) = examples_of(model, name, prompt_column="image", response_column="caption")[0].sequences
        assert np.array_equal(found.token_ids, expected.token_ids)


def test_a_row_that_has_lost_its_image_is_reported(mlkit, model):
    rows = [{"prompt": "What?", "completion": "A cat", "image": image} for image in (save_image("cat.png"), "", None)]
    result = mlkit("optimize inspect", model=model, data=write_jsonl(Path("rows.jsonl"), rows)).result
    assert "2 rows without an image" in str(result["warnings"])


def test_images_that_no_row_names_are_reported(mlkit, model):
    save_image("data/cat.png")
    write_jsonl(Path("data/rows.jsonl"), [{"prompt": "What?", "completion": "A cat"}])
    assert "no row names one" in str(mlkit("optimize inspect", model=model, data="data").result["warnings"])


def test_truncation_never_cuts_an_image(mlkit, model):
    cat = save_image("cat.png")
    write_jsonl(Path("rows.jsonl"), [{"messages": [asked("One", cat), ANSWER, asked("Two", cat), ANSWER]}])
    (whole,) = examples_of(model, "rows.jsonl")[0].sequences
    per_image = int((whole.token_ids < 0).sum()) // 2
    first_reply = int(whole.supervised.argmax())
    for length in range(first_reply + 1, len(whole)):
        truncated = whole.truncated(length)
        assert (truncated.token_ids < 0).sum() in (per_image, 2 * per_image)
        assert truncated.supervised_tokens == whole.supervised[:length].sum()


def test_rows_that_differ_only_in_their_image_have_different_prompts(mlkit, model):
    rows = [{"messages": [asked("What?", save_image(f"{n}.png", seed=n % 2)), ANSWER]} for n in range(3)]
    first, second, third = examples_of(model, write_jsonl(Path("rows.jsonl"), rows))
    assert first.prompt_key == third.prompt_key != second.prompt_key
    assert mlkit("optimize inspect", model=model, data="rows.jsonl").result["duplicate_rows"] == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_inspect_shows_each_image_in_a_process_without_torch(mlkit, model):
    write_jsonl(Path("rows.jsonl"), [{"messages": [asked("What?", save_image("cat.png", (64, 48))), ANSWER]}])
    output, errors = spawn("optimize", "inspect", "--model", model, "--data", "rows.jsonl", "--json").communicate()
    assert output, errors
    result = json.loads(output)
    assert result == mlkit("optimize inspect", model=model, data="rows.jsonl").result
    (image,) = result["samples"][0]["images"]
    assert image["path"] == "cat.png"
    assert image["width"] == 64
    assert image["height"] == 48
    smaller = mlkit("optimize inspect", model=model, data="rows.jsonl", image_size=16).result
    assert result["tokens"] - smaller["tokens"] == image["tokens"] - smaller["samples"][0]["images"][0]["tokens"] > 0
    assert "cat.png: 64 x 48 pixels" in mlkit("optimize inspect", model=model, data="rows.jsonl", json=False).out
