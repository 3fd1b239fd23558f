"""`flash check`."""

from functools import partial
from itertools import pairwise

from flash.cli.output import number, quote_block, say, short_path, table, warn
from flash.config.load import LoadedConfig
from flash.data.chat import Chat
from flash.data.measures import Measures
from flash.data.prepare import PreparedData
from flash.data.store import Example
from flash.environments.probe import Probe, probe_reward
from flash.errors import InputError, count
from flash.workers.inputs import check_reward, read_inputs, reward_pool, scratch_folder

SHOWN_CHARACTERS = 48


def check_inputs(loaded: LoadedConfig) -> None:
    probes = []
    with scratch_folder() as scratch, reward_pool(loaded) as rewards:
        inputs = read_inputs(loaded, scratch)
        assert inputs.chat and inputs.data
        store = inputs.data.train.examples
        examples = store.take(range(min(2, len(store))))
        if rewards:
            check_reward(rewards, inputs.data)
            encode = partial(inputs.chat.tokenizer.encode, add_special_tokens=False)
            probes = probe_reward(rewards, examples, encode)
    _print_data(inputs.data)
    if loaded.algorithm == "sft":
        _print_mask(inputs.chat, examples[0])
    else:
        say("\nThe first prompt, as the model sees it", "bold")
        quote_block(inputs.chat.spell(examples[0].tokens))
    if probes:
        _print_probes(probes)
    for warning in inputs.warnings:
        warn(warning)
    _judge_probes(probes)
    say(f"\nReady: {count(inputs.steps, 'step')} to train.", "bold green")


def _print_data(data: PreparedData) -> None:
    splits = {name: s.measures for name, s in zip(("train", "eval"), data.splits, strict=False)}
    rows = [{"Data": name} | _summary(measures) for name, measures in splits.items()]
    table([list(row.values()) for row in rows], list(rows[0]))
    formats = (found for measures in splits.values() for found in measures.formats)
    for line in dict.fromkeys(f"{f.name}, from {' + '.join(f.columns)}" for f in formats):
        say(f"Recognised {line}. To read other columns, set data.columns.", "dim")
    for name, measures in splits.items():
        if measures.images:
            largest = f"The largest takes {count(measures.largest_image_tokens, 'token')}."
            say(f"Read {count(measures.images, 'image')} in {name}. {largest}", "dim")
        if measures.empty_rows:
            say(f"Skipped {count(measures.empty_rows, 'empty row')} in {name}.", "dim")


def _summary(measures: Measures) -> dict[str, str]:
    cells = {
        "Format": measures.format,
        "Rows": f"{measures.rows:,}",
        "Dropped": f"{measures.dropped:,}",
    }
    lengths = f"mean {measures.tokens / measures.rows:.0f}, longest {measures.longest:,}"
    if measures.is_sft:
        share = measures.trained_tokens / measures.tokens
        cells |= {"Tokens": lengths, "Trained": f"{measures.trained_tokens:,} ({share:.0%})"}
    else:
        cells["Prompt tokens"] = lengths
    return cells | {"From": short_path(measures.source)}


def _print_mask(chat: Chat, example: Example) -> None:
    """A label in the margin shows the mask where colour cannot."""
    total = count(len(example.tokens), "token")
    say(f"\nThe first example: {example.trained_tokens:,} of its {total} are trained", "bold")
    edges = [0, *(edge for span in example.trained for edge in span), len(example.tokens)]
    for index, (start, end) in enumerate(pairwise(edges)):
        label, style = ("trained", "bold green") if index % 2 else ("", "dim")
        # A line also ends where the mask changes, so real line breaks are spelt out.
        text = chat.spell(example.tokens[start:end]).replace("\n", "\\n\n")
        for line in filter(None, text.split("\n")):
            say(f"  {label:7} | {line}", style)


def _print_probes(probes: list[Probe]) -> None:
    say("\nThe reward, on made-up completions", "bold")
    table(
        (
            (
                probe.example.place.rpartition("/")[2],
                probe.label,
                _clipped(probe.completion),
                "error" if probe.score.error else number(probe.score.value),
                "  ".join(f"{name} {number(part)}" for name, part in probe.score.parts.items()),
            )
            for probe in probes
        ),
        ("Row", "Completion", "Text", "Reward", "Parts"),
    )


def _judge_probes(probes: list[Probe]) -> None:
    if failed := [probe for probe in probes if probe.score.error]:
        account = (
            f"The reward failed on {len(failed)} of {len(probes)} completions, and a model can "
            f"write anything. On {_clipped(failed[0].completion)}:\n{failed[0].score.error}"
        )
        if len(failed) == len(probes):
            raise InputError(account)
        warn(account)
    elif len({probe.score.value for probe in probes}) == 1:
        warn("Every completion got the same reward. A reward teaches only where it differs.")


def _clipped(text: str) -> str:
    return repr(text if len(text) <= SHOWN_CHARACTERS else "..." + text[-SHOWN_CHARACTERS:])
