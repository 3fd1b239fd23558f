import pytest

from flash.data.chat import Chat
from flash.environments.episodes.renderer import TurnRenderer
from tests import tiny

TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": {}}}]
ASKED = [{"role": "user", "content": "Hi"}]
RESULTS = [{"role": "tool", "name": "lookup", "content": text} for text in ("first", "second")]
TEMPLATES = {
    "with tools": "{% if tools %}{{ tools | tojson }}{% endif %}" + tiny.CHATML,
    "without tools": tiny.CHATML,
    "two roles": "{% for m in messages if m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('no') }}{% endfor %}" + tiny.CHATML,
    "drops other roles": tiny.CHATML.replace("in messages", "in messages if m.role != 'tool'"),
    "none": None,
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_shows_tools_and_results_as_its_whole_rendering_would(tmp_path, name):
    chat = Chat(tiny.save_tokenizer(tmp_path, TEMPLATES[name]))
    renderer = TurnRenderer(chat, [tiny.END])
    messages, tools = renderer.prompt(ASKED, TOOLS)
    shown = renderer.replies(RESULTS)

    opening, said = chat.encode([chat.render_prompt(messages, tools), "Well"])
    joined = [*opening, *said, tiny.END, *renderer.between_turns(tiny.END, shown)]

    whole = chat.render_prompt([*messages, {"role": "assistant", "content": "Well"}, *shown], tools)
    assert [joined] == chat.encode([whole])
    assert all(word in whole for word in ("Hi", "lookup", "first", "second"))
    assert (tools is not None) == (name == "with tools")
