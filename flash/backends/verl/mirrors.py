"""verl keys that say the same as a Flash key.

A raw override of one sets Flash's key, so that validation, the memory plan and Flash's own loop see
it. Flash's value is written to verl's key only where verl reads that.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flash.config.algorithms import algorithm_spec


@dataclass(frozen=True)
class Mirror:
    flash_key: str
    verl_values: dict[Any, Any] = field(default_factory=dict)
    """Where verl spells a value differently."""
    is_new: bool = False
    is_read_by_verl: bool = False

    def to_verl(self, value: Any) -> Any:
        return self.verl_values.get(value, value)

    def to_flash(self, value: Any) -> Any:
        return next((ours for ours, theirs in self.verl_values.items() if theirs == value), value)


_sent = partial(Mirror, is_read_by_verl=True)
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
VLLM = f"{ROLLOUT}.engine_kwargs.vllm"
DISTILLATION = "distillation.distillation_loss"
_AGGREGATIONS = {
    "token": "token-mean",
    "sequence": "seq-mean-token-mean",
    "constant": "seq-mean-token-sum-norm",
}


def _learner_mirrors(model: str, optim: str) -> dict[str, Mirror]:
    return {
        "trainer.total_training_steps": Mirror("train.steps"),
        "trainer.save_freq": Mirror("train.save_every", {0: -1}),
        "trainer.test_freq": Mirror("train.eval_every", {0: -1}),
        "trainer.n_gpus_per_node": Mirror("worker.gpus"),
        "trainer.nnodes": Mirror("worker.nodes"),
        f"{model}.trust_remote_code": _sent("trust_remote_code"),
        f"{model}.lora_rank": Mirror("lora.rank"),
        f"{model}.lora_alpha": Mirror("lora.alpha"),
        f"{model}.enable_gradient_checkpointing": Mirror("engine.gradient_checkpointing"),
        f"{model}.use_remove_padding": Mirror("engine.packing"),
        f"{optim}.lr": _sent("train.learning_rate"),
        f"{optim}.lr_warmup_steps": Mirror("train.warmup_steps", {0: -1}),
        f"{optim}.lr_warmup_steps_ratio": Mirror("train.warmup_ratio"),
        f"{optim}.weight_decay": _sent("train.weight_decay"),
        f"{optim}.clip_grad": Mirror("train.max_grad_norm"),
    }


_SFT = _learner_mirrors("model", "optim") | {
    "data.train_batch_size": Mirror("train.batch_size"),
    "data.max_length": Mirror("train.max_tokens"),
    "data.max_token_len_per_gpu": Mirror("engine.micro_batch_tokens"),
    "trainer.seed": Mirror("train.seed"),
}
_ROLLOUTS = _learner_mirrors(MODEL, f"{ACTOR}.optim") | {
    "trainer.n_gpus_per_node": _sent("worker.gpus"),
    f"{MODEL}.lora_rank": _sent("lora.rank"),
    "data.train_batch_size": Mirror("rollout.prompts_per_step"),
    "data.max_prompt_length": Mirror("rollout.max_prompt_tokens"),
    "data.max_response_length": Mirror("rollout.max_completion_tokens"),
    f"{ACTOR}.ppo_max_token_len_per_gpu": Mirror("engine.micro_batch_tokens"),
    f"{ACTOR}.fsdp_config.param_offload": _sent("engine.offload_trainer"),
    f"{MODEL}.lora.merge": _sent("engine.merge_adapter"),
    f"{ROLLOUT}.n": Mirror("rollout.group_size"),
    f"{ROLLOUT}.temperature": Mirror("rollout.temperature"),
    f"{ROLLOUT}.top_p": Mirror("rollout.top_p"),
    f"{ROLLOUT}.top_k": Mirror("rollout.top_k", {None: -1}),
    f"{ROLLOUT}.seed": _sent("train.seed"),
    f"{ROLLOUT}.max_num_seqs": _sent("engine.max_num_seqs"),
    f"{ROLLOUT}.max_model_len": _sent("engine.max_model_len"),
    f"{ROLLOUT}.gpu_memory_utilization": _sent("engine.gpu_memory_utilization"),
    f"{ROLLOUT}.free_cache_engine": _sent("engine.engine_mode", {"sleep": True, "resident": False}),
    f"{ROLLOUT}.tensor_model_parallel_size": _sent("engine.tensor_parallel_size"),
    f"{ROLLOUT}.enforce_eager": _sent("engine.enforce_eager"),
    f"{ROLLOUT}.enable_prefix_caching": _sent("engine.prefix_caching"),
    f"{ROLLOUT}.agent.num_workers": Mirror("engine.agent_loop_workers"),
    f"{VLLM}.kv_cache_dtype": _sent("engine.kv_cache_dtype", is_new=True),
    f"{VLLM}.kv_cache_memory_bytes": _sent("engine.kv_cache_memory_bytes", is_new=True),
    f"{VLLM}.max_lora_rank": _sent("engine.max_lora_rank", is_new=True),
    f"{VLLM}.attention_backend": _sent("engine.attention_backend", {"auto": None}, is_new=True),
    "ray_kwargs.ray_init.num_cpus": _sent("engine.ray_cpus"),
}
_GRPO = _ROLLOUTS | {
    f"{ACTOR}.loss_agg_mode": Mirror("grpo.aggregation", _AGGREGATIONS),
    f"{ACTOR}.clip_ratio_low": Mirror("grpo.clip_low"),
    f"{ACTOR}.clip_ratio_high": Mirror("grpo.clip_high"),
    f"{ACTOR}.kl_loss_coef": Mirror("grpo.kl_coef"),
    f"{ACTOR}.entropy_coeff": Mirror("grpo.entropy_coef"),
}
_OPD = _ROLLOUTS | {
    f"{DISTILLATION}.loss_mode": Mirror(
        "opd.loss", {"reverse_kl": "k1", "forward_kl": "forward_kl_topk"}
    ),
    f"{DISTILLATION}.topk": Mirror("opd.top_k"),
}
MIRRORS = {"sft": _SFT, "grpo": _GRPO, "opd": _OPD}


def mirrors_of(algorithm: str) -> dict[str, Mirror]:
    """An algorithm needs a table of its own only if verl has keys for its options."""
    return MIRRORS.get(algorithm) or (_ROLLOUTS if algorithm_spec(algorithm).generates else _SFT)
