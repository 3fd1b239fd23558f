import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.renderers import renderer_from_config

from flash.config.schema import RunConfig
from flash.data.prepare import prepare_data
from flash.engines.vllm.images import EnginePrompts
from flash.errors import RunError
from flash.models.tokenizer import load_chat
from tests import tiny


def test_vllm_gives_an_unsplit_image_the_trainers_tokens_and_pixels(tmp_path):
    model = tiny.save_vision_model(tmp_path / "model")
    (tmp_path / "a.png").write_bytes(tiny.picture(0))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "What?", "image": "a.png"}])
    unsplit = {"size": {"longest_edge": 16}}
    data = {"train": str(rows), "image_processor_kwargs": unsplit}
    config = RunConfig(model="m", data=data, rollout={"prompts_per_step": 1})
    (example,) = prepare_data(config, load_chat(model, config), tmp_path, "grpo").train.examples

    def render(options):
        engine = EngineArgs(str(model), mm_processor_kwargs=options, mm_processor_cache_gb=0)
        prompts = EnginePrompts(renderer_from_config(engine.create_engine_config()))
        return prompts.prompt(example.tokens, example.images)

    assert render(unsplit)["prompt_token_ids"] == list(example.tokens)
    with pytest.raises(RunError, match="other tokens than the trainer"):
        render({})
