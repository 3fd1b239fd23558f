"""`flash check`."""

from flash.cli.output import number, quote_block, say, short_path, table, warn
from flash.config.load import LoadedConfig
from flash.data.prepare import PreparedData
from flash.environments.probe import probe_reward
from flash.errors import InputError, count
from flash.workers.inputs import check_reward, read_inputs, reward_pool, scratch_folder

SHOWN_CHARACTERS = 48


def check_inputs(loaded: LoadedConfig) -> None:
    with scratch_folder() as scratch, reward_pool(loaded.config) as rewards:
        inputs = read_inputs(loaded, scratch)
        assert inputs.chat and inputs.data
        check_reward(rewards, inputs.data)
        store = inputs.data.train.examples
        examples = store.take(range(min(2, len(store))))
        probes = probe_reward(rewards, examples)
    _print_data(inputs.data)
    say("\nThe first prompt, as the model sees it", "bold")
    quote_block(inputs.chat.tokenizer.decode(examples[0].tokens))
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
    for warning in inputs.warnings:
        warn(warning)
    if failed := [probe for probe in probes if probe.score.error]:
        account = (
            f"The reward failed on {len(failed)} of {len(probes)} completions, and a model can "
            f"write anything. On {_clipped(failed[0].completion)}:\n{failed[0].score.error}"
        )
        if len(failed) == len(probes):
            raise InputError(account)
        warn(account)
    elif len({probe.score.value for probe in probes}) == 1:
        warn("Every completion got the same reward. GRPO learns only where rewards differ.")
    say(f"\nReady: {count(inputs.steps, 'step')} to train.", "bold green")


def _print_data(data: PreparedData) -> None:
    table(
        (
            (
                name,
                f"{measures.rows:,}",
                f"{measures.dropped:,}",
                measures.format,
                f"mean {measures.tokens / measures.rows:.0f}, longest {measures.longest:,}",
                short_path(measures.source),
            )
            for name, split in zip(("train", "eval"), data.splits, strict=False)
            for measures in [split.measures]
        ),
        ("Data", "Rows", "Dropped", "Format", "Prompt tokens", "From"),
    )


def _clipped(text: str) -> str:
    return repr(text if len(text) <= SHOWN_CHARACTERS else "..." + text[-SHOWN_CHARACTERS:])
