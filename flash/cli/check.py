"""`flash check`."""

from functools import partial

from flash.cli.output import number, quote_block, say, short_path, table, warn
from flash.cli.trial import print_mask, show_trial
from flash.config.load import LoadedConfig
from flash.data.measures import Measures
from flash.data.prepare import PreparedData
from flash.environments.pools import Pools
from flash.environments.probe import Probe, probe_reward
from flash.errors import InputError, count
from flash.hardware.machine import this_machine
from flash.launch.inputs import Inputs, read_inputs, scratch_folder
from flash.launch.planning import machine_findings
from flash.launch.trials import check_pools, trial_pools

SHOWN_CHARACTERS = 48


def check_inputs(loaded: LoadedConfig, episodes: int | None = None) -> None:
    with scratch_folder() as scratch, trial_pools(loaded) as pools:
        inputs = read_inputs(loaded, scratch)
        check_pools(pools, loaded, inputs)
        _check_without_model(loaded, inputs, pools)
        if pools.rewards or pools.environments:
            show_trial(pools, loaded, inputs, scratch, episodes)
    if loaded.config.worker.place == "local":
        for finding in machine_findings(loaded, this_machine(loaded.config.worker.gpus)):
            warn(finding.detail)
    say(f"\nReady: {count(inputs.steps, 'step')} to train.", "bold green")


def _check_without_model(loaded: LoadedConfig, inputs: Inputs, pools: Pools) -> None:
    assert inputs.chat and inputs.data
    store, probes = inputs.data.train.examples, []
    examples = store.take(range(min(2, len(store))))
    # Made-up completions are single turns, which an episode's reward never gets.
    if pools.rewards and not pools.environments:
        encode = partial(inputs.chat.tokenizer.encode, add_special_tokens=False)
        probes = probe_reward(pools.rewards, examples, encode)
    _print_data(inputs.data)
    if loaded.algorithm == "sft":
        example = examples[0]
        total = count(len(example.tokens), "token")
        say(f"\nThe first example: {example.trained_tokens:,} of its {total} are trained", "bold")
        print_mask(inputs.chat, example.tokens, example.trained)
    elif pools.environments:
        names = [tool["function"]["name"] for tool in pools.environments.offer.tools]
        say(f"\nRollouts are episodes. Tools: {', '.join(names) or 'none'}.")
    else:
        say("\nThe first prompt, as the model sees it", "bold")
        quote_block(inputs.chat.spell(examples[0].tokens))
    if probes:
        _print_probes(probes)
    for warning in inputs.warnings:
        warn(warning)
    _judge_probes(probes)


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
