"""Every config key. docs/config.md is generated from these classes and their docstrings."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, model_validator

from flash.config.fields import Float, Int, OneOrSeveral, Section, Text, Texts
from flash.config.reward import EnvironmentValue, RewardConfig
from flash.config.worker import WorkerConfig

Quantization = Literal["none", "fp8", "4bit"]


class DataConfig(Section):
    """The rows to learn from, and how a row becomes a conversation."""

    train: Text
    """A JSONL, JSON, CSV, TSV, Parquet, xlsx or text file, which may be gzipped; a pattern such
    as `parts/*.jsonl`; the name of a Hub dataset; or `reasoning-gym:TASK`, which is the default
    when `environment` names that task."""
    eval: Text | None = None
    """Held-out rows, measured before, during and after training."""
    eval_fraction: Float | None = Field(None, gt=0, lt=1)
    """In place of `eval`, hold out this share of `train`'s rows."""
    eval_seed: Int = Field(0, ge=0, lt=2**31)
    """Chooses the rows that `eval_fraction` holds out. `train.seed` has no say in that."""
    subset: Text | None = None
    """The configuration of a Hub dataset, such as `main`."""
    split: Text = "train"
    """The split that a Hub dataset in `train` is read from."""
    eval_split: Text = "test"
    """The split that a Hub dataset in `eval` is read from."""
    sheet: Text | None = None
    """The sheet of an xlsx workbook. Unset: the one that has the rows."""
    columns: dict[Text, Text] = {}
    """New columns, each with the column or nested field it is read from, such as
    `{prompt: instruction, completion: instances.0.output}`."""
    prompt_column: Text | None = None
    """The column with the prompt. Unset: it is found by its name, such as `question`."""
    ignore_columns: Texts = []
    """Columns that are [left out on purpose](data.md#columns-that-are-left-out), such as a
    `context` that only the reward reads, or a `label` that does not judge the answer."""
    system_prompt: Text | None = None
    """Put before every conversation that has no system message of its own."""
    chat_template: Text | None = None
    """A Jinja file, or the Hub name or folder of a model whose template to use. Unset: the one
    saved with `lora.init_from`, or else the model's own.
    See [another chat template](models.md#another-chat-template)."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Passed to the model's chat template, such as `{enable_thinking: false}`."""
    image_processor_kwargs: dict[str, JsonValue] = {}
    """Passed to the model's image processor, to bound an image's tokens: SmolVLM takes
    `{do_image_splitting: false}`, and Qwen-VL `{max_pixels: 200704}`."""
    ignore_image_column: bool = False
    """Treat a column named `image` or `images` like any other, and show the model text alone."""


class LoraConfig(Section):
    """The adapter. With `init_from`, rank, alpha and targets come from the earlier adapter."""

    rank: Int = Field(16, ge=1, le=512)
    """The adapter's rank."""
    alpha: Int = Field(32, ge=1)
    """The update is scaled by alpha / rank."""
    targets: Texts = Field(["all-linear"], min_length=1)
    """Layers to adapt, such as `[q_proj, v_proj]`. `all-linear` is every linear layer of the
    language model except its output head, expert routers, routed experts, and the
    [few that vLLM cannot adapt](models.md#layers-left-out)."""
    init_from: Text | None = None
    """Start from this run, checkpoint (`RUN/step-N`) or PEFT adapter folder."""


class TrainConfig(Section):
    """How long to train, and the optimizer (AdamW)."""

    steps: Int | None = Field(None, ge=1)
    """How many steps to take, passing over the data as often as needed. Wins over `epochs`."""
    epochs: Int = Field(1, ge=1)
    """How many passes over the data to make when `steps` is unset."""
    learning_rate: Float = Field(5e-5, gt=0, le=1)
    """The peak learning rate. LoRA wants about ten times that of full fine-tuning."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up."""
    warmup_steps: Int = Field(0, ge=0)
    """Steps over which the learning rate climbs to its peak."""
    warmup_ratio: Float | None = Field(None, ge=0, le=1)
    """In place of `warmup_steps`, warm up for this share of the run's steps, rounded up."""
    weight_decay: Float = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: Float = Field(1.0, gt=0)
    """Gradients are scaled down to this norm."""
    batch_size: Int = Field(32, ge=1)
    """SFT and DPO: rows in one step."""
    max_tokens: Int = Field(2048, ge=2)
    """SFT and DPO: a longer conversation is cut here, and counted."""
    seed: Int = Field(0, ge=0, lt=2**31)
    """Seeds the adapter's first weights, the order of the data, and sampling."""
    save_every: Int = Field(20, ge=0)
    """Steps between checkpoints. The last step is always saved, and so is one that gives the best
    held-out result so far; 0 saves only the last."""
    keep_checkpoints: Int = Field(3, ge=0)
    """How many of the newest checkpoints to keep, beside the best. 0 keeps all."""
    eval_every: Int = Field(20, ge=0)
    """Steps between evaluations. 0 evaluates only before and after training."""
    early_stop_patience: Int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row without a new best. The adapter is then the best
    step's, not the last one's."""
    max_minutes: Float | None = Field(None, gt=0)
    """Finish with the first step that ends after this much wall time. A resume counts afresh."""


class RolloutConfig(Section):
    """What each step of GRPO or OPD samples."""

    prompts_per_step: Int = Field(16, ge=1)
    """Prompts in one step."""
    group_size: Int = Field(8, ge=1)
    """Completions for each prompt. GRPO compares them, so it needs at least 2."""
    max_prompt_tokens: Int = Field(512, ge=1)
    """Rows with longer prompts are dropped and counted, never cut."""
    max_completion_tokens: Int = Field(256, ge=1)
    """A completion is cut off here. In an episode it is all that follows the prompt, replies
    included."""
    max_turns: Int = Field(8, ge=1)
    """An episode ends after this many of the model's turns."""
    max_turn_tokens: Int | None = Field(None, ge=1)
    """One turn of an episode is cut off here, and the episode goes on."""
    run_ahead: Int = Field(0, ge=0, le=64)
    """Keep generating for later steps while a step waits for slow episodes. No token is trained
    more than this many steps after it was sampled."""
    temperature: Float = Field(1.0, ge=0.01)
    """The sampling temperature. GRPO's loss uses the same one."""
    top_p: Float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability."""
    top_k: Int | None = Field(None, ge=1)
    """Sample from this many of the likeliest tokens."""
    min_p: Float = Field(0.0, ge=0, le=1)
    """Sample from the tokens that have at least this share of the likeliest one's probability."""
    stop: Texts = []
    """A completion ends with the first of these strings, which stays in its text unless it is a
    special token."""
    max_retries: Int = Field(2, ge=0, le=100)
    """Further rounds for completions that the engine lost. What is still missing is left out."""


class GrpoConfig(Section):
    """GRPO's loss. `variant` fills in whichever of the next four keys are unset."""

    variant: Literal["grpo", "dr_grpo", "dapo", "gspo"] = "dapo"
    """Which published loss to use. `gspo` also takes one probability ratio per completion."""
    aggregation: Literal["sequence", "token", "constant"] | None = None
    """Average within each completion and then over completions (`sequence`), over all tokens
    (`token`), or divide by completions x `max_completion_tokens` (`constant`)."""
    advantage_scale: Literal["group", "batch", "none"] | None = None
    """Divide advantages by the standard deviation of the group's rewards, the step's, or not."""
    clip_low: Float | None = Field(None, gt=0, lt=1)
    """The probability ratio is clipped below at 1 - clip_low."""
    clip_high: Float | None = Field(None, gt=0)
    """The probability ratio is clipped above at 1 + clip_high."""
    updates_per_step: Int = Field(1, ge=1)
    """Split a step's prompts over this many optimizer updates. Clipping acts from the second."""
    kl_coef: Float = Field(0.0, ge=0)
    """The weight of the KL penalty against the policy that the run started from."""
    entropy_coef: Float = Field(0.0, ge=0)
    """The weight of a bonus for entropy."""
    mask_truncated: bool = False
    """Leave completions that hit the token limit out of the loss. They stay in the baseline."""
    replace_flat: Int = Field(0, ge=0)
    """Fresh prompts that a step may draw, each in place of a group whose rewards are all equal."""
    pilot_size: Int | None = Field(None, ge=2)
    """Sample this many of a group's completions first, and the rest only if their rewards differ.
    It [saves samples](grpo.md#flat-groups) on prompts that are solved or hopeless."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_variant(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        preset = VARIANTS.get(str(values.get("variant", "dapo")), {})
        return values | {key: value for key, value in preset.items() if values.get(key) is None}


VARIANTS: dict[str, dict[str, Any]] = {
    name: {"aggregation": aggregation, "advantage_scale": scale, "clip_low": low, "clip_high": high}
    for name, aggregation, scale, low, high in (
        ("grpo", "sequence", "group", 0.2, 0.2),
        ("dr_grpo", "constant", "none", 0.2, 0.2),
        ("dapo", "token", "group", 0.2, 0.28),
        ("gspo", "sequence", "group", 3e-4, 4e-4),
    )
}


class ToolsConfig(Section):
    """What the model may call in an [episode](environments.md), beside an Environment's own."""

    functions: Texts = []
    """`file.py` for all its public functions, or `file.py:function`."""
    mcp: Texts = []
    """MCP servers, each a Python file, a command, or the URL of one that is running."""
    timeout_seconds: Float = Field(30.0, gt=0, le=86_400)
    """A call that takes longer is answered with an error."""
    max_output_characters: Int = Field(2000, ge=1)
    """A longer result is cut here, and says so."""


class AgentConfig(Section):
    """Your own [agent](agents.md), which plays each episode by calling the model over HTTP."""

    function: Text | None = None
    """`file.py:function`, which takes `base_url` and `api_key`. `agent: file.py:function` is short
    for this."""
    command: Text | None = None
    """In place of `function`, a program. It gets `OPENAI_BASE_URL` and `OPENAI_API_KEY`, reads the
    row as JSON, and prints its result last."""
    timeout_seconds: Float = Field(300.0, gt=0, le=86_400)
    """An agent that goes this long without calling the model or ending is stopped, and counts as
    an error."""

    @model_validator(mode="before")
    @classmethod
    def _spell_out(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value

    @property
    def named(self) -> str | None:
        return self.function or self.command


class EvalConfig(Section):
    """How `data.eval` is measured."""

    max_rows: Int | None = Field(None, ge=1)
    """Use only this many rows, from the top."""
    temperature: Float = Field(0.0, ge=0)
    """0 takes the likeliest token each time. Otherwise `rollout`'s other settings apply."""


class TeacherConfig(Section):
    """The model that OPD learns from: a local one, or one behind `url`."""

    model: Text | None = None
    """A Hub name or folder. With `url`, the name that the server knows it by."""
    revision: Text | None = None
    """The branch, tag or commit of a Hub teacher, or with `url` of its tokenizer. Unset: `main`.
    The run records the commit."""
    quantization: Quantization = "none"
    """Hold a local teacher's linear layers in 8 or 4 bits, as `quantization` does the student's."""
    url: Text | None = None
    """An OpenAI-compatible endpoint that returns prompt log-probabilities, as vLLM's does."""
    tokenizer: Text | None = None
    """With `url`: a Hub name or folder with the teacher's tokenizer. Unset: `model`."""
    api_key_env: Text | None = None
    """The name of the environment variable that holds the endpoint's key."""
    max_concurrency: Int = Field(16, ge=1, le=1024)
    """Requests to the endpoint at once."""
    timeout_seconds: Float = Field(120.0, gt=0, le=86_400)
    """The time limit of one request."""
    max_retries: Int = Field(4, ge=0, le=100)
    """Further tries of a request after a 429, a 5xx or a lost connection."""


class OpdConfig(Section):
    """On-policy distillation's loss."""

    loss: Literal["reverse_kl", "forward_kl"] = "reverse_kl"
    """`forward_kl` matches the teacher's `top_k` tokens, and needs the student's tokenizer."""
    top_k: Int = Field(16, ge=1, le=1024)
    """How many of the teacher's likeliest tokens `forward_kl` uses."""
    reward_weight: Float = Field(1.0, ge=0)
    """With an `environment`, the weight of its group advantages. 0 only measures the reward."""
    max_attempts: Int = Field(3, ge=1)
    """How often a step is sampled before the run fails, if the teacher gives it no signal."""

    @property
    def teacher_top_k(self) -> int:
        return self.top_k if self.loss == "forward_kl" else 0


class DpoConfig(Section):
    """[DPO](dpo.md)'s loss."""

    beta: Float = Field(0.1, gt=0)
    """Scales the log-ratios. A higher one keeps the policy nearer to where it started."""
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """`sigmoid` is DPO's own. Each is TRL's `loss_type` of that name."""
    sft_weight: Float = Field(0.0, ge=0)
    """The weight of the chosen answer's mean cross-entropy, which keeps that answer likely."""


class SupervisorConfig(Section):
    """What happens when a run hangs or fails. See [troubleshooting](troubleshooting.md)."""

    stall_seconds: Float = Field(1200.0, ge=1)
    """A run that makes no progress for this long has hung."""
    max_retries: Int = Field(3, ge=0, le=100)
    """Restarts after a lack of memory, a hang or a fault of the machine. A new checkpoint starts
    the count again."""
    retry_seconds: Float = Field(2.0, ge=0, le=600)
    """The pause before a restart. Each further one is four times as long, up to 10 minutes."""


Tracker = Literal["wandb", "tensorboard", "mlflow"]


class TrackingConfig(Section):
    """Where a copy of the metrics goes. See [trackers](trackers.md)."""

    to: Annotated[list[Tracker], OneOrSeveral] = []
    """Any of `wandb`, `tensorboard` and `mlflow`. Each is an extra of the same name."""
    project: Text = "flash"
    """W&B's project, and MLflow's experiment."""
    name: Text | None = None
    """The run's name there. Unset: that of its directory."""
    finish_seconds: Float = Field(60.0, ge=0, le=86_400)
    """How long trackers get to send what is left, once the run has ended."""


class EngineConfig(Section):
    """Pins. An unset key is derived; `flash plan` shows its value and the reason."""

    max_num_seqs: Int | None = Field(None, ge=1)
    """Sequences that one engine generates at once."""
    max_model_len: Int | None = Field(None, ge=2)
    """The engine's context length, in tokens."""
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8"] | None = None
    """The KV cache's number format. `auto` is vLLM's word for the model's own, bfloat16."""
    kv_cache_memory_bytes: Int | None = Field(None, ge=1)
    """The size of the KV cache on each GPU."""
    gpu_memory_utilization: Float | None = Field(None, gt=0, le=1)
    """The share of each GPU that the engine may take, cache included."""
    engine_mode: Literal["resident", "sleep"] | None = None
    """Whether the engine keeps its memory during the update."""
    share_weights: bool | None = None
    """Keep one copy of the base for engine and trainer. The engine then sleeps only its cache."""
    offload_trainer: bool | None = None
    """Move the trainer's frozen weights, a teacher's too, to host memory during generation."""
    tensor_parallel_size: Int | None = Field(None, ge=1)
    """GPUs that share one engine."""
    shard_trainer: bool | None = None
    """Split the trainer's frozen weights, a teacher's too, over the GPUs."""
    micro_batch_tokens: Int | None = Field(None, ge=2)
    """Tokens in one forward and backward pass. The gradient does not depend on it."""
    gradient_checkpointing: bool | None = None
    """Recompute activations in the backward pass to save memory."""
    offload_activations: bool | None = None
    """Keep checkpointed activations in host memory, and run each MLP in chunks of tokens."""
    packing: bool | None = None
    """Join sequences end to end in the update, instead of padding them."""
    fused_layers: bool | None = None
    """Use fused forms of the adapter, norms, rotary positions, gates and loss in the update."""
    single_process: bool | None = None
    """Keep the trainer and the engine in one process, without Ray. Needs one GPU."""
    in_process_engine: bool | None = None
    """Under Ray, run each GPU's engine in its trainer's process, as a run without Ray does."""
    merge_adapter: bool | None = None
    """Add the adapter into the engine's weights, instead of applying it beside them."""
    lora_kernels: Literal["flash", "vllm"] | None = None
    """Whose code applies an adapter that is not merged."""
    fused_decoding: bool | None = None
    """Decode Llama's and Qwen's dense layers with Flash's kernels. Needs an H100 or H200."""
    decode_stride: Int | None = Field(None, ge=1, le=64)
    """Tokens that vLLM decodes for each call of its scheduler. Not with vLLM's LoRA kernels."""
    overlap_update: bool | None = None
    """GRPO: make the passes for scored groups while the others still decode. The step stays
    on-policy."""
    max_lora_rank: Literal[1, 8, 16, 32, 64, 128, 256, 320, 512] | None = None
    """The rank that the engine reserves room for."""
    enforce_eager: bool | None = None
    """Generate without CUDA graphs."""
    attention_backend: Text | None = None
    """vLLM's attention backend, such as `FLASH_ATTN`, `FLASHINFER` or `TRITON_ATTN`."""
    vision_attention_backend: Text | None = None
    """vLLM's attention backend for a vision tower."""
    prefix_caching: bool | None = None
    """Compute a prompt once for its whole group."""
    agent_loop_workers: Int | None = Field(None, ge=1)
    """Processes that run the environment."""
    ray_cpus: Int | None = Field(None, ge=1)
    """CPUs that Ray is told it has."""
    device: Literal["cpu", "mps", "cuda"] | None = None
    """The embedded backend's device."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The embedded backend's format for base weights. The adapter is always float32."""


class RunConfig(Section):
    """One run."""

    model: Text
    """A Hub name, or a folder in Hugging Face's layout."""
    revision: Text | None = None
    """A Hub model's branch, tag or commit. Unset: `main`. The run
    [records the commit](runs.md#the-models-commit), and keeps to it."""
    quantization: Quantization = "none"
    """Hold the base's linear layers in 8 or 4 bits, to fit a larger model. A checkpoint that is
    already quantised is recognised by itself. See [quantised bases](quantization.md)."""
    trust_remote_code: bool = False
    """Allow the model's own Python code to run."""
    environment: EnvironmentValue | None = None
    """`file.py`, `file.py:function`, a built-in, `reasoning-gym:TASK`, or several with weights:
    see [rewards](rewards.md). It may also be `verifiers:TASKSET` or `openenv:URL`: see
    [libraries](libraries.md). GRPO needs it, unless an `agent` gives the score; OPD can mix it
    in."""
    output: Text | None = None
    """The run directory, which must be new or empty. Unset: a new one under `./runs`."""
    verl_overrides: Texts = []
    """Raw Hydra strings, applied last and checked against verl's config."""
    data: DataConfig
    lora: LoraConfig = LoraConfig()
    train: TrainConfig = TrainConfig()
    rollout: RolloutConfig = RolloutConfig()
    grpo: GrpoConfig = GrpoConfig()
    opd: OpdConfig = OpdConfig()
    dpo: DpoConfig = DpoConfig()
    teacher: TeacherConfig = TeacherConfig()
    reward: RewardConfig = RewardConfig()
    tools: ToolsConfig = ToolsConfig()
    agent: AgentConfig = AgentConfig()
    eval: EvalConfig = EvalConfig()
    supervisor: SupervisorConfig = SupervisorConfig()
    tracking: TrackingConfig = TrackingConfig()
    worker: WorkerConfig = WorkerConfig()
    engine: EngineConfig = EngineConfig()


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in RunConfig.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
KEYS = {name: field for name, field in RunConfig.model_fields.items() if name not in SECTIONS} | {
    f"{section}.{name}": field
    for section, model in SECTIONS.items()
    for name, field in model.model_fields.items()
}
"""Every key that holds a value, by its dotted name."""
