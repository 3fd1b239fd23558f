"""Episodes and rewards under each family's published template."""

from copy import deepcopy

import pytest

from flash.data.chat import Chat
from flash.data.replies import ToolCall
from flash.engines.interface import Generated, Sampling
from flash.environments.episodes.renderer import TurnRenderer
from flash.errors import InputError
from flash.models.tokenizer import load_chat
from flash.rollouts.collectors import open_collector, open_pools
from flash.rollouts.turns import BatchStream, read_turn
from tests import published_templates as published
from tests.data.test_replies import (
    ASKED,
    CALLERS,
    CALLS,
    ONE_CALL_A_TURN,
    TOOLS,
    calling,
    chat_of,
    ends_of,
    written,
)
from tests.rollouts.scripts import BANK

pytestmark = published.needs_templates

RESULTS = [
    {"role": "tool", "name": call.name, "content": text}
    for call, text in zip(CALLS, ("high", "full"), strict=True)
]


def renderer_of(name):
    return TurnRenderer(chat_of(name), ends_of(name))


def joining(name, end, replies):
    renderer, tokenizer = renderer_of(name), chat_of(name).tokenizer
    last = tokenizer.convert_tokens_to_ids(end)
    return tokenizer.decode(renderer.between_turns(last, renderer.replies(replies)))


@pytest.mark.parametrize("name", CALLERS)
def test_results_follow_the_sampled_calls_as_the_template_writes_them(name):
    chat, renderer, ends = chat_of(name), renderer_of(name), ends_of(name)
    assert renderer.check_calls() == []
    for size in (1,) if name in ONE_CALL_A_TURN else (1, 2):
        turn, shown = calling(CALLS[:size]), renderer.replies(RESULTS[:size])
        (whole,) = chat.encode([chat.render_prompt([*ASKED, turn, *shown], TOOLS)])
        tokens = written(name, turn)[1]
        # From the last call's name, which may be in a header that the prompt began.
        spelt = chat.tokenizer.decode(tokens)
        said = spelt[spelt.rindex(CALLS[size - 1].name) :]
        (rest,) = chat.encode([chat.tokenizer.decode(whole).rpartition(said)[2]])
        has_ended = rest[0] in ends

        joined = renderer.between_turns(rest[0] if has_ended else tokens[-1], shown)

        assert joined == rest[has_ended:]
        assert [reply["role"] for reply in shown] == ["tool"] * size


@pytest.mark.parametrize("name", sorted({*published.NAMES} - {*CALLERS}))
def test_a_template_without_calls_still_shows_tools_and_results(name):
    renderer = renderer_of(name)

    assert len(renderer.check_calls()) == name.startswith("lfm2")
    assert "moon_phase" in renderer.render(*renderer.prompt(ASKED, TOOLS))
    joined = joining(name, published.end_markers(name)[0], RESULTS)
    assert joined.index("high") < joined.index("full")


@pytest.mark.parametrize(
    ("name", "end", "role", "start"),
    [
        ("gptoss", "<|return|>", "user", "<|start|>user<|message|>high<|end|><|start|>assistant"),
        ("gptoss", "<|call|>", "tool", "<|start|>functions.tide to=assistant<|channel|>"),
        ("glm5", "<|observation|>", "tool", "<tool_response>high"),
        ("glm5", "<|user|>", "user", "high<|assistant|>"),
        ("glm5", "<|endoftext|>", "tool", "<|observation|><tool_response>high"),
        ("gemma4", "<|tool_response>", "tool", "response:tide{"),
        ("gemma4", "<turn|>", "tool", "<|tool_response>response:tide{"),
        ("llama3_1", "<|eom_id|>", "tool", "<|start_header_id|>ipython"),
        ("olmo3_instruct", "<|endoftext|>", "user", "\n<|im_start|>user"),
        ("inkling", "<|content_model_end_sampling|>", "user", "<|message_user|>"),
    ],
)
def test_a_turn_is_closed_once_and_the_next_is_opened_once(name, end, role, start):
    assert joining(name, end, [RESULTS[0] | {"role": role}]).startswith(start)


def test_a_template_that_only_describes_a_known_form_gets_no_warning():
    tokenizer = deepcopy(published.tokenizer("lfm2"))
    tokenizer.chat_template = tokenizer.chat_template.replace("List of", "Use <tool_call> for")

    assert TurnRenderer(Chat(tokenizer), []).check_calls() == []


def test_no_result_is_lost_where_a_template_takes_one_call_a_turn():
    assert joining("llama3_1", "<|eot_id|>", RESULTS).count("ipython") == 2


THOUGHT = "<think>\nHm.\n</think>\n\n"
CALL = '<tool_call>{"name": "tide", "arguments": {"text": "Brest"}}</tool_call>'


def text_of(name, tokens, prompt, stop=()):
    sampling = Sampling(999, 1.0, 1.0, None, list(stop), ends_of(name))
    output = Generated(tokens, [0.0] * len(tokens))
    return read_turn(chat_of(name), output, sampling, prompt, TOOLS)[1]


@pytest.mark.parametrize(
    "name",
    ["gptoss", "gemma4_v5", "gemma4_v10", "inkling", "mistral_large_4", "muse_spark", "qwen3"],
)
def test_a_reward_gets_reasoning_in_think_tags(name):
    fields = dict.fromkeys(("reasoning_content", "thinking"), "Hm.")
    prompt, tokens = written(name, {"role": "assistant", "content": "At noon."} | fields)
    cut = next(n for n in range(len(tokens)) if chat_of(name).decode(tokens[:n]).endswith("Hm"))

    assert text_of(name, tokens, prompt) == f"{THOUGHT}At noon."
    assert text_of(name, tokens, prompt, ["no"]) == f"{THOUGHT}At no"
    assert "</think>" not in text_of(name, tokens[:cut], prompt)


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "inkling", "mistral_large_4"])
def test_a_reward_gets_calls_in_tool_call_tags(name):
    prompt, tokens = written(name, calling([ToolCall("tide", {"text": "Brest"})]))

    assert text_of(name, tokens, prompt) == CALL


class Replaying:
    """Says the given turns, one after the other."""

    def __init__(self, chat, turns):
        self.turns = iter(chat.encode(turns))

    def generate(self, prompts, *_):
        return [Generated(tokens := next(self.turns), [0.0] * len(tokens))]

    def stream(self):
        return BatchStream(self)


@pytest.fixture
def with_tools(project):
    (project / "tools.py").write_text("def double(number: int) -> int:\n    return 2 * number\n")
    budgets = ("rollout.max_prompt_tokens=2000", "rollout.max_completion_tokens=1500")
    return "tools.functions=tools.py", "engine.agent_loop_workers=1", *budgets


def test_an_episode_goes_on_after_a_malformed_call_and_a_good_one(project, make_job, with_tools):
    job = make_job(f"model={published.save_model(project / 'model', 'gptoss')}", *with_tools)
    chat, head = load_chat(job.model_folder, job.config), "<|channel|>commentary json<|message|>"
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    turns = [
        f" to=functions.double{head}{{number<|call|>",
        f'{thought} to=functions.double{head}{{"number": 4}}<|call|>',
        f"{thought}<|channel|>final<|message|>8<|return|>",
    ]
    model, sampling = Replaying(chat, turns), Sampling.of(job.config.rollout, job.end_tokens)
    with open_pools(job) as pools, open_collector(job, model, chat, pools) as collector:
        (rollout,) = collector.roll(job.data.train.examples.take([0]), 1, sampling).flat

    episode = rollout.episode
    assert (rollout.text, episode.tool_calls, episode.tool_errors) == (f"{THOUGHT}8", 2, 1)
    assert episode.turns[1]["content"].startswith("Error: the call is not valid JSON.")
    assert chat.tokenizer.decode(episode.tokens).endswith(
        f"{turns[1]}<|start|>functions.double to=assistant<|channel|>commentary<|message|>"
        f'"8"<|end|><|start|>assistant{turns[2]}'
    )


@pytest.fixture
def unreadable(project):
    model = published.save_model(project / "model", "qwen2_5")
    template = published.template("qwen2_5").replace("tool_call>", "action>")
    (model / "chat_template.jinja").write_text(template)
    return f"model={model}"


@pytest.mark.parametrize("command", ["check", "plan", "train"])
def test_a_form_that_cannot_be_read_is_refused(project, flash, with_tools, unreadable, command):
    result = flash(command, "grpo", unreadable, *with_tools)

    assert result.code == 2
    assert "Flash cannot read: '<action>" in " ".join(result.err.split())
    assert not list(project.glob("runs/*"))


def test_an_environments_own_tools_are_checked_once_it_is_loaded(project, flash, unreadable):
    (project / "environment.py").write_text(BANK)

    (warning,) = flash("plan", "grpo", unreadable, "--json").json["warnings"]
    result = flash("train", "grpo", unreadable)

    assert warning.startswith("Training will refuse tools in")
    assert result.code == 2 and "cannot read" in " ".join(result.err.split())


def test_a_form_whose_values_would_change_is_refused():
    tokenizer = deepcopy(published.tokenizer("glm5"))
    tokenizer.chat_template = tokenizer.chat_template.replace("<arg_value>", "<arg_value>=")

    with pytest.raises(InputError, match="cannot read"):
        TurnRenderer(Chat(tokenizer), []).check_calls()


def test_gpt_oss_goes_on_from_its_reasoning_to_its_answer(project, make_job):
    job = make_job(f"model={published.save_model(project / 'model', 'gptoss')}")

    assert job.end_tokens == sorted(published.end_ids("gptoss"))
    assert published.tokenizer("gptoss").convert_tokens_to_ids("<|end|>") not in job.end_tokens
