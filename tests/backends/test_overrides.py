import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from flash.backends.verl.compose import compose
from flash.backends.verl.hydra_strings import New, build_overrides
from tests import tiny

AWKWARD = st.lists(
    st.sampled_from([*"\\'\"${}[],=: #?\n\té中~+@a1", "${", "???", "null", "True", "inf", "1e3"])
).map("".join)
SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), AWKWARD
)


@settings(max_examples=600)
@given(SCALARS | st.lists(SCALARS, max_size=4))
@example("???")
@example("C:\\runs\\${x}\\")
def test_any_value_survives_hydra_and_omegaconf(value):
    config = OmegaConf.create({"section": {"old": 0}})
    strings = build_overrides({"section": {"old": value, "new": New(value)}})
    ConfigLoaderImpl._apply_overrides_to_config(
        OverridesParser.create().parse_overrides(strings), config
    )
    arrived = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)["section"]
    assert repr(arrived["old"]) == repr(arrived["new"]) == repr(value)


def test_a_plan_composes_with_verls_config_and_builds_its_dataclasses(project, flash):
    from verl.utils.config import omega_conf_to_dataclass

    model = tiny.save_model(project / "my model, v=2 'é' ${x}")
    planned = flash(
        *("plan", "grpo", "--gpu", "b200", "--json", f"model={model}", "rollout.top_k=40"),
        *("grpo.variant=gspo", "engine.kv_cache_dtype=fp8", "engine.engine_mode=sleep"),
    ).json
    config = compose("grpo", planned["overrides"]).actor_rollout_ref
    assert config.model.path == str(model)
    config.model.path = "plain"
    rollout, actor = map(omega_conf_to_dataclass, (config.rollout, config.actor))
    assert (rollout.max_num_seqs, config.model.lora_rank) == (16, 4)
    assert rollout.free_cache_engine and rollout.enable_sleep_mode
    assert rollout.cudagraph_capture_sizes[-1] == 16
    engine = rollout.engine_kwargs["vllm"]
    assert (engine["kv_cache_dtype"], engine["max_lora_rank"]) == ("fp8", 8)
    assert engine["kv_cache_memory_bytes"] == planned["settings"]["kv_cache_memory_bytes"]["value"]
    assert actor.optim.lr == 0.01


def test_sft_and_opd_plans_compose_too(project, flash, tiny_model):
    words = ("--gpu", "h100", "--json", f"teacher.model={tiny_model}", "train.batch_size=5")
    sft = compose(
        "sft", flash("plan", "sft", *words, "verl_overrides=optim.lr=0.5").json["overrides"]
    )
    assert (sft.optim.lr, sft.model.path) == (0.5, str(tiny_model))
    opd = compose("opd", flash("plan", "opd", *words).json["overrides"])
    assert opd.actor_rollout_ref.rollout.max_num_seqs == 16


def test_what_flashs_own_loop_does_is_not_told_to_verl(project, flash):
    def overrides(*settings):
        return flash("plan", "grpo", "--gpu", "h100", "--json", *settings).json["overrides"]

    of_the_loop = ("train.steps=9", "train.save_every=3", "grpo.variant=gspo", "rollout.top_k=40")
    assert overrides(*of_the_loop, "lora.alpha=7", "train.max_grad_norm=2") == overrides()
    assert overrides("train.weight_decay=0.1") != overrides()


ROLLOUT = "actor_rollout_ref.rollout"


def plan_with(flash, raw):
    return flash("plan", "grpo", "--gpu", "h100", "--json", f"verl_overrides={raw}")


@pytest.mark.parametrize(
    "raw, setting, value",
    [
        (f"{ROLLOUT}.max_num_seqs=48", "max_num_seqs", 48),
        (f"{ROLLOUT}.free_cache_engine=true", "engine_mode", "sleep"),
        (f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_dtype=fp8", "kv_cache_dtype", "fp8"),
        (f"{ROLLOUT}.n=16", "max_num_seqs", 64),
    ],
)
def test_a_raw_override_comes_last_and_the_plan_sees_it(project, flash, raw, setting, value):
    planned = plan_with(flash, raw).json
    assert planned["overrides"][-1] == raw
    assert planned["settings"][setting]["value"] == value
    assert len(planned["warnings"]) == (value == "fp8")  # Which says what it costs.


@pytest.mark.parametrize(
    "raw, message",
    [
        (f"{ROLLOUT}.max_num_seq=8", f"Did you mean '{ROLLOUT}.max_num_seqs'?"),
        (f"+{ROLLOUT}.enable_sleep_mod=true", "a key that verl does not have"),
        (f"{ROLLOUT}.n=1", "needs at least 2"),
        (f"{ROLLOUT}.max_num_batched_tokens=many", "wrong type"),
        (f"{ROLLOUT}.n=2,4", "one key to one value"),
        (f"{ROLLOUT}.engine_kwargs.vllm.block_size=32", "use +"),
        (f"+{ROLLOUT}.engine_kwargs.vllm.max_num_seqs=1024", "overrule the plan"),
        ("algorithm.adv_estimator=gae", "contradicts the config"),
        ("not an override", "is not a Hydra override"),
    ],
)
def test_a_bad_raw_override_is_refused(project, flash, raw, message):
    result = plan_with(flash, raw)
    assert result.code == 2 and message in result.err


def test_a_raw_override_that_nothing_reads_is_not_passed_over_in_silence(project, flash):
    (warning,) = plan_with(flash, "critic.optim.lr=0.1").json["warnings"]
    assert "has no effect" in warning
