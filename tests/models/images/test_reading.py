"""From rows with images to examples."""

import io
import json
import pickle
import shutil
from base64 import b64encode

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Pillow

from flash.data.image_files import BrokenImage, decode
from flash.data.images import Expansion, Image, expand, image_spans, open_images
from flash.data.prompts import message_text
from flash.data.turns import place_images
from flash.errors import InputError, RunError
from tests import tiny

PNG = tiny.picture(0)
BASE64 = b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
ASKED = {"type": "text", "text": "What?"}
UNSPLIT = {"image_processor_kwargs": {"do_image_splitting": False}}


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture(autouse=True)
def files(tmp_path):
    for number, name in enumerate(("a.png", "b.png", "bare")):
        (tmp_path / name).write_bytes(tiny.picture(2 * (number == 1)))


def test_every_way_to_give_an_image_makes_the_same_example(prepare, tmp_path):
    cells = [
        "a.png",
        ["a.png"],
        '["a.png"]',
        URL,
        BASE64,
        {"path": "a.png"},
        str(tmp_path / "bare"),
    ]
    parts = [
        {"type": "image", "image": "a.png"},
        {"type": "image", "path": "a.png", "text": None},
        {"type": "image", "url": (tmp_path / "a.png").as_uri()},
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "source": {"type": "base64", "data": BASE64}},
    ]
    spoken = [{"from": "human", "value": "<image>What?"}]
    sources = [
        [{"prompt": "What?", "image": cell} for cell in cells],
        [{"question": "<image>What?", "Images": "bare"}],
        [{"conversations": spoken, "image": "a.png"}],
        [user(part, ASKED) for part in parts]
        + [user({"type": "image"}, ASKED) | {"images": [URL]}],
    ]
    found = [example for rows in sources for example in list(prepare(rows).train.examples)]
    mapped = prepare([{"prompt": "What?", "m": {"photo": "a.png"}}], columns={"images": "m.photo"})

    for example in [*found, *mapped.train.examples]:
        assert (example.tokens, example.images) == (found[0].tokens, found[0].images)
        assert example.messages == user({"type": "image"}, ASKED)["messages"]
        assert open_images(example.images)[0].tobytes() == decode(PNG).tobytes()


def test_paths_start_at_each_data_file_and_may_be_in_a_table(prepare, tmp_path):
    for number in range(2):
        (tmp_path / f"part{number}").mkdir()
        (tmp_path / f"part{number}/a b.png").write_bytes(tiny.picture(number))
        (tmp_path / f"part{number}/rows.csv").write_text("prompt,image\nWhat?,a b.png\nNone?,\n")

    examples = list(prepare(tmp_path / "part*/rows.csv").train.examples)

    assert [len(example.images) for example in examples] == [1, 0, 1, 0]
    assert examples[0].images != examples[2].images


def test_a_parquet_files_bytes_stay_out_of_what_goes_to_the_reward(prepare, tmp_path):
    large = tiny.picture(0, (200, 200))
    cells = [[{"bytes": large, "path": "gone.png"}], [{"bytes": None, "path": "b.png"}], None]
    table = pyarrow.table({"prompt": ["What?"] * 3, "images": cells})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")

    examples = list(prepare(tmp_path / "rows.parquet").train.examples)

    assert [[p.size for p in open_images(e.images)] for e in examples] == [
        [(200, 200)],
        [(16, 16)],
        [],
    ]
    assert len(pickle.dumps(examples[0])) < len(large) / 20


def test_a_datasets_image_column_is_read_and_a_broken_image_names_its_row(prepare, monkeypatch):
    import datasets

    def serve(*contents):
        cells = [[{"bytes": content, "path": None}] for content in contents]
        rows = datasets.Dataset.from_dict({"prompt": ["What?"] * len(cells), "images": cells})
        typed = rows.cast_column("images", datasets.List(datasets.Image()))
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: typed)

    serve(PNG)
    [example] = prepare("some/pictures").train.examples
    assert open_images(example.images)[0].tobytes() == decode(PNG).tobytes()
    serve(PNG, PNG[:200])
    with pytest.raises(InputError, match=r"some/pictures \(train\), row 2: its image is damaged"):
        prepare("some/pictures")


def test_images_are_found_after_the_rows_that_the_format_was_recognised_from(prepare):
    rows = [{"prompt": f"{n}"} for n in range(520)] + [{"prompt": "What?", "image": "a.png"}]
    assert prepare(rows).as_json()["images"] == 1


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"image": "c.png"}, r"its image, .*c.png, is not a file"),
        ({"image": ["a.png", "."]}, "image 2, .* is not a file"),
        ({"image": "rows.jsonl"}, "is not a whole PNG, JPEG"),
        ({"image": b64encode(PNG[:200]).decode()}, "is damaged"),
        ({"image": "data:image/png;base64,é"}, "is not valid base64"),
        ({"image": "https://example.invalid/a.png"}, "Flash fetches none"),
        ({"image": 7}, "is not a path, bytes or a data URL"),
        ({"image": "a\0.png"}, "is not a path, bytes or a data URL"),
        ({"image": "a" * 300}, "cannot be read|is not a file"),
        ({"prompt": "<image>"}, "calls for 1 image from the row's image column, which has 0"),
        ({"prompt": "<image><image>", "image": "a.png"}, "calls for 2 images"),
        ({"prompt": user({"type": "image"})["messages"]}, "calls for 1 image"),
        ({"prompt": user({"image": URL})["messages"], "image": URL}, "calls for 0 images"),
        ({"prompt": [{"role": "system", "content": [{"image": URL}]}]}, "only a user's turn"),
        ({"system": "<image>", "image": "a.png"}, "its rendering has <image> 2 times"),
    ],
)
def test_a_broken_row_is_named_with_its_cause(prepare, row, cause):
    with pytest.raises(InputError, match=rf"rows.jsonl:2: .*({cause})"):
        prepare([{"prompt": "What?", "image": "a.png"}, {"prompt": "What?"} | row])


def test_what_cannot_take_images_says_so_and_how_to_go_without(prepare, tiny_model):
    rows = [{"prompt": "What?", "answer": "This", "image": "a.png"}]
    for options, cause in (
        ({"model": tiny_model}, "the model reads text alone"),
        ({"algorithm": "opd"}, "distillation shows its teacher text alone"),
    ):
        with pytest.raises(InputError, match=f"rows.jsonl:1: .*{cause}.*ignore_image_column=true"):
            prepare(rows, **options)
        assert prepare(rows, ignore_image_column=True, **options).largest_image is None
    with pytest.raises(InputError, match="no prompt to show the image in"):
        prepare([{"text": "A cat", "image": "a.png"}], "sft")
    assert not prepare([{"prompt": "Run", "image": "python:3.12"}], model=tiny_model).warnings


@pytest.mark.parametrize("family", ["gemma3", "paligemma", "mllama"])
def test_a_model_that_reads_images_otherwise_is_refused(prepare, tmp_path, family):
    tiny.save_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "vision_config": {}}))
    with pytest.raises(InputError, match="does not read one as tokens of a causal prompt"):
        prepare([{"prompt": "What?", "image": "a.png"}], model=tmp_path)


def test_images_under_another_name_get_a_warning(prepare):
    [warning] = prepare([{"prompt": "What?", "photo": "a.png"}]).warnings
    assert "data.columns.images=photo" in warning


def test_the_processors_options_bound_an_images_tokens(prepare, tmp_path, vision_model):
    rows = [{"prompt": "What?", "image": b64encode(tiny.picture(0, (64, 64))).decode()}]
    qwen = vision_model("qwen2_5_vl")

    def slots(**options):
        return prepare(rows, **options).largest_image.expansion.slots

    assert (slots(), slots(**UNSPLIT)) == (20, 4)
    assert (slots(model=qwen), slots(model=qwen, image_processor_kwargs={"max_pixels": 1024})) == (
        64,
        16,
    )
    with pytest.raises(InputError, match="Did you mean 'do_image_splitting'"):
        slots(image_processor_kwargs={"do_image_spliting": False})
    with pytest.raises(InputError, match=r"data\.image_processor_kwargs"):
        slots(image_processor_kwargs={"size": "small"})
    with pytest.raises(InputError, match=r"Dropped 1 of 1 row.*can give images fewer tokens"):
        slots(sections={"rollout": {"max_prompt_tokens": 30}})


def test_sft_trains_the_answers_alone_and_never_cuts_an_image(prepare, vision_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(vision_model())
    texts = ("<image>A?", "one", "and <image>?", "two")
    turns = [
        {"role": r, "content": t} for r, t in zip(("user", "assistant") * 2, texts, strict=True)
    ]
    rows = [{"messages": turns, "images": ["a.png", "b.png"]}]

    [whole] = prepare(rows, "sft").train.examples
    start, end = image_spans(whole.tokens, whole.images)[1]

    trained = [tokenizer.decode(whole.tokens[slice(*span)]) for span in whole.trained]
    assert trained == ["one<|im_end|>", "two<|im_end|>"]
    for limit, length, images in ((start - 1, start - 1, 1), (end - 1, start, 1), (end, end, 2)):
        [cut] = prepare(rows, "sft", sections={"train": {"max_tokens": limit}}).train.examples
        assert (cut.tokens, cut.images) == (whole.tokens[:length], whole.images[:images])
        assert cut.trained == whole.trained[:1]


def test_a_processors_own_template_shows_the_image_and_one_for_parts_keeps_text(
    prepare, tmp_path, vision_model
):
    from transformers import AutoTokenizer

    rows = [{"prompt": "What?", "image": "a.png", "answer": "A"}, {"prompt": "Hi", "answer": "B"}]
    expected = [(e.tokens, e.trained) for e in prepare(rows, "sft").train.examples]
    whole = AutoTokenizer.from_pretrained(vision_model()).chat_template
    for name, template in (
        ("text", tiny.CHATML),
        ("parts", whole.replace("m.content is string", "false")),
    ):
        model = shutil.copytree(vision_model(), tmp_path / name)
        (model / "chat_template.jinja").unlink()
        (model / "chat_template.json").write_text(json.dumps({"chat_template": whole}))
        config = json.loads((model / "tokenizer_config.json").read_text())
        (model / "tokenizer_config.json").write_text(
            json.dumps(config | {"chat_template": template})
        )

        found = prepare(rows, "sft", model=model).train.examples

        assert [(example.tokens, example.trained) for example in found] == expected


def test_rows_differ_by_their_images_contents(prepare, tmp_path):
    rows = [{"prompt": "What?", "image": name} for name in ("a.png", "b.png", "bare")]
    before = prepare(rows, eval_fraction=0.3)
    held, kept = ({e.images for e in split.examples} for split in before.splits)
    assert held.isdisjoint(kept) and sum(split.measures.images for split in before.splits) == 3
    assert len(before.warnings) == 1 and "rows.jsonl:3 repeats" in before.warnings[0]

    (tmp_path / "b.png").write_bytes(tiny.picture(5))
    after = prepare(rows, eval_fraction=0.3).train.measures

    assert after.rows_checksum != before.train.measures.rows_checksum
    assert after.tokens_checksum == before.train.measures.tokens_checksum


def test_an_image_is_decoded_as_a_viewer_shows_it():
    wide, exif = Pillow.new("RGB", (32, 16), "red"), Pillow.Exif()
    wide.paste("blue", (0, 0, 16, 16))
    exif[0x0112] = 6
    upright = decode(saved(wide, "JPEG", exif=exif))
    assert upright.size == (16, 32) and not upright.getexif()
    assert upright.getpixel((8, 4)) == pytest.approx((0, 0, 255), abs=8)
    for content, colour in (
        (saved(Pillow.new("RGBA", (4, 4))), (255, 255, 255)),
        (saved(Pillow.new("LA", (4, 4), (0, 128))), (127, 127, 127)),
        (saved(Pillow.new("P", (4, 4)), transparency=0), (255, 255, 255)),
        (saved(Pillow.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(Pillow.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Pillow.fromarray(np.full((4, 4), 1 << 14, np.uint16))), (64, 64, 64)),
        (saved(Pillow.fromarray(np.full((4, 4), 0.25, np.float32)), "TIFF"), (64, 64, 64)),
        (saved(wide, "GIF", save_all=True, append_images=[wide.rotate(180)]), (0, 0, 255)),
    ):
        assert decode(content).getpixel((1, 1)) == pytest.approx(colour, abs=2)
    for edge in (9000, 20000):
        with pytest.raises(BrokenImage, match="over 64 million pixels"):
            decode(f"P4 {edge} {edge} ".encode())


@settings(max_examples=60)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]), st.data())
def test_a_damaged_file_gives_a_picture_or_a_cause(kind, data):
    content = bytearray(tiny.picture(0, format=kind))
    with pytest.raises(BrokenImage):
        decode(bytes(content[: data.draw(st.integers(0, len(content) - 40))]))
    content[data.draw(st.integers(0, 99))] = data.draw(st.integers(0, 255))
    try:
        assert decode(bytes(content)).mode == "RGB"
    except BrokenImage as error:
        assert ". " in str(error)


@settings(max_examples=50)
@given(
    st.lists(st.lists(st.text("a<> ", max_size=3), min_size=1, max_size=3), min_size=1, max_size=3)
)
def test_markers_take_the_columns_images_in_order_and_no_text_is_lost(turns):
    messages = [{"role": "user", "content": "<image>".join(texts)} for texts in turns]
    column = [f"{n}.png" for n in range(sum(len(texts) - 1 for texts in turns) or 2)]

    placed, images = place_images(messages, column)

    assert images == column
    assert [message_text(message) for message in placed] == list(map("".join, turns))


@settings(max_examples=50)
@given(
    st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=3),
    st.lists(st.integers(0, 2)),
)
def test_an_images_tokens_are_found_again_whatever_is_sampled_after_them(shapes, sampled):
    images, tokens = [], []
    for text, frame, slots in shapes:
        expansion = Expansion((*[1] * frame, *[0] * (slots + 1), *[1] * frame), 0)
        images.append(Image("digest", None, expansion, None, "row 1"))
        tokens += [1] * text + [0]
    expanded = expand(tokens, images)

    spans = image_spans(expanded + sampled, images)

    assert [tuple(expanded[a:b]) for a, b in spans] == [i.expansion.tokens for i in images]
    assert spans[-1][1] == len(expanded)
    with pytest.raises(RunError, match="row 1: its prompt no longer holds"):
        image_spans(expanded[:-1], images)


def test_each_of_a_rows_sequences_has_the_images_before_its_turn(prepare, tmp_path):
    template = tiny.VISION_CHATML.replace("IMAGE", "<image>").replace(
        "{% if enable_thinking is false %}", "{% if true %}"
    )
    model = tiny.save_vision_model(tmp_path / "model", template=template)
    answer = {"role": "assistant", "content": "That."}
    turns = [user({"type": "image", "image": name})["messages"][0] for name in ("a.png", "b.png")]
    rows = [{"messages": [turns[0], answer, turns[1], answer]}]
    [example] = prepare(rows, "sft", model, **UNSPLIT).train.examples
    first, second = example.sequences
    assert first.images == second.images[:1] and len(second.images) == 2
    for one in example.sequences:
        assert image_spans(one.tokens, one.images)[-1][1] < one.trained[0][0]
