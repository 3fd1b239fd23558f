"""data.chat_template, and an end token that LoRA cannot teach."""

import json

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import flash as api
from flash.config.load import load_config
from flash.launch.base_model import read_base
from flash.launch.inputs import read_inputs, read_teacher
from flash.launch.trained import find_trained
from flash.remote.named_paths import named_paths
from tests import tiny

OTHER = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }}:").replace("assistant\n", "assistant:\n")
TURNS = [{"role": role, "content": role[0]} for role in ("user", "assistant") * 2]
SFT = ("train.batch_size=4", "train.steps=1")


def inputs(project, *words, algorithm="sft"):
    (scratch := project / f"scratch-{len(list(project.iterdir()))}").mkdir()
    return read_inputs(load_config(algorithm, None, [*SFT, *words]), scratch)


def trained_text(read):
    (example,) = read.data.train.examples.take([0])
    return "".join(read.chat.spell(example.tokens[a:b]) for a, b in example.trained)


@pytest.fixture
def base(project):
    """Only <|endoftext|> was trained, and the configs name it."""
    folder = tiny.save_model(project / "base")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][tiny.END] = weights["lm_head.weight"][1] + 1e-3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    name_end(folder, 0)
    return folder


def name_end(folder, token):
    for name in ("config.json", "generation_config.json"):
        values = json.loads((folder / name).read_text()) | {"eos_token_id": token}
        (folder / name).write_text(json.dumps(values))


@pytest.mark.parametrize("source", ["chat.jinja", "saved.json", "other"])
def test_a_template_comes_from_a_file_or_a_model(project, source):
    (project / "chat.jinja").write_bytes(OTHER.replace("\n", "\r\n").encode("utf-8-sig"))
    (project / "saved.json").write_text(json.dumps({"chat_template": OTHER}))
    tiny.save_tokenizer(project / "other", OTHER)
    read = inputs(project, f"data.chat_template={source}")
    assert read.chat_template == OTHER and "user:" in read.chat.render(TURNS)
    config = load_config("sft", None, [f"data.chat_template={source}"]).config
    assert ("data.chat_template", str(project / source)) in named_paths(config)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jinja", b"x\n{% for m in messages %}", "a.jinja:2: Unexpected end"),
        ("a.jinja", b"Hello", "does not write the user's message"),
        ("a.jinja", b" ", "is empty"),
        ("a.jinja", OTHER.encode("utf-16"), "Save it as UTF-8"),
        ("a.json", b"{}", "gives no chat_template"),
        ("a.jinja", None, "does not exist"),
    ],
)
def test_a_bad_template_is_refused(project, flash, name, content, message):
    if content:
        (project / name).write_bytes(content)
    result = flash("plan", "sft", f"data.chat_template={name}")
    assert result.code == 2 and message in result.err


def test_the_template_goes_with_the_adapter(project, flash, backend_here):
    (project / "chat.jinja").write_text(OTHER)
    assert flash("train", "sft", *SFT, "data.chat_template=chat.jinja", "output=a").code == 0
    assert flash("runs", "resume", "a", "train.steps=2").code == 0
    (project / "chat.jinja").unlink()
    for adapter in ("a", "a/step-1"):
        assert inputs(project, f"lora.init_from={adapter}", algorithm="grpo").chat_template == OTHER
    assert read_base(find_trained("a"), project).missing_template == OTHER
    exported = api.Run("a").export("exported")
    assert AutoTokenizer.from_pretrained(exported).chat_template == OTHER


def test_a_teacher_keeps_its_own_template(project, tiny_model):
    (project / "chat.jinja").write_text(OTHER)
    words = ("data.chat_template=chat.jinja", f"teacher.model={tiny_model}")
    _, chat = read_teacher(load_config("opd", None, words).config, will_run=True)
    assert chat.tokenizer.chat_template == tiny.CHATML


def test_an_untrained_end_gives_way_to_the_models_own(project, base):
    assert trained_text(inputs(project)).endswith("<|im_end|>")
    read = inputs(project, "model=base")
    assert trained_text(read) == "0<|endoftext|>" and 0 in read.end_tokens
    assert sum("never trained on" in warning for warning in read.warnings) == 1
    original = inputs(project, "model=base", algorithm="grpo").chat
    assert read.chat.render_prompt(TURNS[:1]) == original.render_prompt(TURNS[:1])
    assert read.chat.render(TURNS) == original.render(TURNS).replace(
        "a<|im_end|>", "a<|endoftext|>"
    )


def test_with_no_usable_end_the_run_is_refused_or_warned(project, base, flash):
    name_end(base, 1)
    result = flash("train", "sft", "model=base")
    assert result.code == 2 and "answers would not end" in result.err
    name_end(base, tiny.END)
    read = inputs(project, "model=base")
    assert read.chat_template is None and "answers would not end" in " ".join(read.warnings)


def test_damaged_weights_are_explained_to_sft_too(base, flash):
    (base / "model.safetensors").write_text("version https://git-lfs")
    result = flash("train", "sft", "model=base")
    assert result.code == 2 and "git lfs pull" in result.err


def test_a_turn_with_reasoning_gets_the_other_end_too(project, base):
    thought = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = tiny.CHATML.replace("{{ m.content }}", thought + "{{ m.content }}")
    (project / "chat.jinja").write_text(template)
    chat = inputs(project, "model=base", "data.chat_template=chat.jinja").chat
    turns = [TURNS[0], TURNS[1] | {"reasoning_content": "r"}]
    assert chat.render(turns).endswith("<think>r</think>a<|endoftext|>\n")
