import base64

import openai

import flash as api
from flash.config.schema import RunConfig
from flash.models.tokenizer import load_chat
from tests import tiny

WHOLE = {"do_image_splitting": False}


def test_a_vision_model_is_evaluated_served_and_exported_with_its_images(project, children_here):
    model = tiny.save_vision_model(project / "vision")
    for number in range(8):
        (project / f"{number}.png").write_bytes(tiny.picture(number, (32, 32)))
    rows = [{"prompt": "What?", "image": f"{number}.png", "answer": "FF"} for number in range(8)]
    tiny.write_rows(project / "train.jsonl", rows)
    values = {"model": model, "data": {"eval": "train.jsonl", "image_processor_kwargs": WHOLE}}
    run = api.train("sft", None, values, quiet=True)
    assert run.evaluate(measure="loss", quiet=True).verdict == "better"
    rolled = run.evaluate({"eval.temperature": 0, "eval.max_rows": 1}, quiet=True)
    (sample,) = rolled.examples[0]["adapter"]
    assert sample["images"] == 1

    url = f"data:image/png;base64,{base64.b64encode(tiny.picture(0, (32, 32))).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    with run.serve(quiet=True) as server, openai.OpenAI(base_url=server.url, api_key="-") as client:
        messages = [{"role": "user", "content": parts}]
        reply = client.chat.completions.create(
            model=server.model, messages=messages, temperature=0, max_tokens=8
        )
    assert reply.usage.prompt_tokens == run.plan.json["workload"]["prompt_tokens"] - len("FF$\n")
    assert reply.choices[0].message.content == sample["completion"]

    merged = run.export("merged", merge=True, quiet=True)
    config = RunConfig(model="m", data={"train": "t"})
    assert (
        load_chat(merged, config).processor.chat_template
        == load_chat(model, config).processor.chat_template
    )
