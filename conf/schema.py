"""Every setting, with its default, its bounds and a line of help. Settings are frozen values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

Default = TypeVar("Default")
Value = str | int | float | bool | list[str] | None
StoredSettings = dict[str, Value]  # by dotted key, as JSON holds them


@dataclass(frozen=True)
class Rules:
    """Holds what a setting's field says about itself. It is in the field's metadata, under "rules"."""

    help: str
    low: float | None
    high: float | None
    choices: tuple[str, ...]
    fixed_for_run: bool


def setting(
    default: Default, help: str, low: float | None = None, high: float | None = None, *, of: tuple[str, ...] = ()
) -> Default:
    """Declares a setting that lies between `low` and `high`, or is one `of` a few words."""
    return field(default=default, metadata={"rules": Rules(help, low, high, of, fixed_for_run=False)})


def fixed(
    default: Default, help: str, low: float | None = None, high: float | None = None, *, of: tuple[str, ...] = ()
) -> Default:
    """Declares a setting that can change the trained weights, and that a resumed run must therefore keep."""
    return field(default=default, metadata={"rules": Rules(help, low, high, of, fixed_for_run=True)})


@dataclass(frozen=True)
class ModelSettings:
    base: str = fixed("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub name, folder, `seatrial:SHAPE` or `recipe:NAME`.")
    revision: str | None = fixed(None, "Branch, tag or commit of the base on the hub.")
    head: str = fixed(
        "joint", "How a decision is read. On a Clef base, `joint` is its own head.", of=("joint", "readout")
    )
    full: bool = fixed(False, "Train all weights, and no adapter: `flow`, `sft`, `dpo` and `rl`.")
    lora_rank: int = fixed(16, "Rank of the adapter on every linear layer.", 1, 1024)
    lora_alpha: float = fixed(32.0, "The adapter is scaled by alpha / rank.", 1e-3)
    lora_dropout: float = fixed(0.0, "Dropout on the adapter's input.", 0, 0.9)


@dataclass(frozen=True)
class DataSettings:
    train: str | None = fixed(None, "Training file or URL. Unset: the recipe's sample.")
    validation: str | None = fixed(None, "Validation file. Unset: held out of `data.train`.")
    test: str | None = fixed(None, "Test file, used for the final figures only.")
    holdout: float = fixed(0.1, "Share of `data.train` held out, by each row's hash.", 0.001, 0.5)
    text_column: str | None = fixed(None, "A table's text column. Unset: found by its name.")
    label_column: str | None = fixed(None, "A table's label column. Unset: found by its name.")
    question: str | None = fixed(None, "The question that a table answers. Unset: its label column's name.")
    # These two change the rows, whose hash a resumed run must keep.
    encoding: str = setting("utf-8", "Encoding of the text files, such as `cp1252` or `utf-16`.")
    label_separator: str | None = setting(None, "What parts several labels in one cell; `none` if nothing does.")


@dataclass(frozen=True)
class TrainSettings:
    steps: int | None = fixed(None, "Optimizer steps. Unset: as many as `train.epochs` takes.", 1)
    epochs: float | None = fixed(None, "Passes over the rows. Unset: 2, 3 on a small encoder, 1 over a sample.", 1e-3)
    batch_size: int = fixed(0, "Rows in a step, over all workers. 0: what suits the device.", 0)
    micro_batch_size: int | None = fixed(None, "Most rows in one forward pass; gradients accumulate.", 1)
    lr: float | None = fixed(None, "Peak learning rate of the adapter or the blocks. Unset: by recipe and base.", 0)
    head_lr: float = fixed(1e-3, "Peak learning rate of the head, or of the fusion module.", 0)
    warmup: float = fixed(0.1, "Share of the steps over which the rates rise.", 0, 1)
    delay: float = fixed(0.0, "Share of the steps for which the body waits before that.", 0, 1)
    head_warmup: float | None = fixed(None, "The head's own share. Unset: `train.warmup`.", 0, 1)
    head_delay: float = fixed(0.0, "Share of the steps for which the head waits.", 0, 1)
    weight_decay: float = fixed(0.01, "AdamW's weight decay.", 0)
    max_grad_norm: float = fixed(1.0, "Gradients are clipped to this norm.", 1e-6)
    average: float | None = fixed(None, "End with a moving average of the weights, over this share of the steps.", 0, 1)
    patience: int | None = fixed(None, "Keep the best epoch, and stop after so many worse ones; 0 for neither.", 0)
    label_smoothing: float = fixed(0.05, "Share of a label spread over all options.", 0, 0.9)
    brier_weight: float = fixed(0.5, "Weight of the Brier term beside the cross-entropy.", 0)
    seed: int = fixed(0, "Seeds the order of rows and the initial weights.", 0, 2**31)
    workers: int = fixed(1, "Training processes; each is on a GPU of its own if the cluster has any.", 1)
    gpus: float | None = setting(None, "A worker's share of its GPU. Unset: by the memory that it needs.", 0.001, 1)
    strategy: str = fixed("ddp", "`fsdp` shards the base over the workers.", of=("ddp", "fsdp"))
    schedule: str = fixed("prefix", "`plain` computes every path apart.", of=("prefix", "plain"))
    rematerialize: bool = fixed(False, "Recompute each layer in the backward pass, to save memory.")
    precision: str = fixed("auto", "`auto` is BF16 on a GPU and FP32 on a CPU.", of=("auto", "fp32", "bf16"))
    checkpoint_every: int = setting(50, "Steps between checkpoints.", 1)
    eval_every: int | None = setting(None, "Steps between figures on the validation rows. Unset: first and last.", 1)
    report_to: str | None = setting(None, "Also log the run to `MLFLOW_TRACKING_URI`.", of=("mlflow",))
    max_failures: int = setting(3, "How often lost workers are replaced.", 0)


@dataclass(frozen=True)
class DecisionSettings:
    min_accuracy: float | None = setting(
        None, "Answers less sure than this accuracy needs are marked for review. Unset: the training run's.", 0, 1
    )
    prompt: str = fixed("auto", "The `readout` head's prompt.", of=("auto", "standard", "options_first"))


@dataclass(frozen=True)
class PredictSettings:
    workers: int | None = setting(None, "Processes that label a file. Unset: one for each GPU, or else node.", 1, 1024)


@dataclass(frozen=True)
class TuneSettings:
    metric: str | None = setting(None, "The validation figure that ranks the trials. Unset: the recipe's own.")
    samples: int = setting(8, "Draws from the ranges, for each point of the grid.", 1, 1000)
    parallel: int = setting(1, "Trials that train at once.", 1, 1000)
    stop_early: bool = setting(True, "Stop the worse half of the trials after a third of their steps.")


@dataclass(frozen=True)
class DpoSettings:
    beta: float = fixed(0.1, "How strongly the policy is held to the initial one.", 1e-6)


@dataclass(frozen=True)
class RlSettings:
    reward: str = fixed("numeric", "`exact`, `numeric`, `FILE.py:FUNCTION`, `MODULE:FUNCTION` or a reward model.")
    reward_timeout_s: float = setting(60.0, "How long a reward function may take to load, or for one reply.", 0.01)
    group: int = fixed(8, "Replies sampled for each prompt.", 2, 1024)
    max_tokens: int = fixed(256, "Most tokens of a reply.", 1)
    beta: float = fixed(0.001, "Weight of the KL term against the initial policy.", 0)
    loop_weights: str = fixed("uniform", "How a looped model's loops count.", of=("uniform", "progressive", "exit"))
    alpha: float = fixed(1.0, "`progressive`: loop t counts as t to this power.", -16, 16)
    wave_tokens: int = fixed(1024, "Tokens whose activations are held at once, besides shared prompts.", 1)


@dataclass(frozen=True)
class ChatSettings:
    template: str | None = fixed(None, "A Jinja chat template, as text. Unset: the model's own.")
    best_of: int = setting(1, "Replies sampled for a request, of which the best is returned.", 1, 64)
    reward: str | None = setting(None, "Ranks them: a sequence classifier or a `reward` run. Unset: their likelihood.")
    reward_template: str | None = setting(None, "The reward model's chat template. Unset: its own.")
    reward_label: str | None = setting(None, "The good label of a classifier with several. Unset: its last.")
    reward_tokens: int | None = setting(None, "The reward model reads the last so many. Unset: all that it can.", 4)
    temperature: float | None = setting(None, "Default of a request; 0 is greedy. Unset: the model's, or 1.", 0, 2)
    top_p: float | None = setting(None, "Default of a request. Unset: the model's, or 1.", 0, 1)
    top_k: int | None = setting(None, "Default of a request; 0 for no limit. Unset: the model's, or 0.", 0)
    min_p: float | None = setting(None, "Default of a request. Unset: the model's, or 0.", 0, 1)
    presence_penalty: float = setting(0.0, "Default of a request.", -2, 2)
    frequency_penalty: float = setting(0.0, "Default of a request.", -2, 2)
    repetition_penalty: float | None = setting(None, "Default of a request. Unset: the model's, or 1.", 0.1, 10)
    stop: tuple[str, ...] | None = setting(None, "Default of a request. Unset: the model's `stop_strings`.")
    max_tokens: int | None = setting(None, "Default of a request, if there is room. Unset: the model's, or 1,024.", 1)
    max_input_tokens: int | None = setting(None, "Longest prompt. Unset: what the model and the cache hold.", 1)
    drop_old_messages: bool = setting(False, "Drop whole old messages from a history that is too long.")
    cache_mb: int | None = setting(None, "Cache of running and recent conversations. Unset: 512; on a GPU, more.", 1)
    prefill_tokens: int | None = setting(None, "Prompt tokens between two decode steps. Unset: 256; GPU, 2,048.", 1)
    draft_tokens: int | None = setting(None, "Guessed tokens that one step checks. Unset: 7; GPU, none.", 0, 11)
    share_base: bool = setting(False, "Keep the adapter unshared, and share replicas with others on the same base.")
    keep_text: bool = setting(False, "Store prompts and replies, so that preference votes can be exported.")


@dataclass(frozen=True)
class ImageSettings:
    size: int | None = fixed(None, "Side of the square pictures, in pixels. Unset: the base's, or 512.", 1, 4096)
    steps: int | None = fixed(None, "Sampling steps. Unset: the base's, or 28.", 2, 1000)
    guidance: float | None = fixed(None, "Scale of the guidance; 1 for none. Unset: the base's, or 5.", 1, 100)


@dataclass(frozen=True)
class FusionSettings:
    blocks: int = fixed(1, "Blocks of the predictor, copied from the teacher's last.", 1, 2)
    full_every: int = fixed(4, "One step in so many runs the whole teacher.", 2)
    hidden_weight: float = fixed(0.1, "Weight of the hidden state's error beside the velocity's.", 0)
    seeds: int = fixed(4, "Trajectories for each row of prompts.", 1, 10_000)
    store: bool = fixed(True, "Compute each trajectory once, and keep it in `SEATRIAL_HOME/trajectories`.")


@dataclass(frozen=True)
class QuantSettings:
    method: str = setting(
        "auto", "`auto` keeps `gptq` or `search`, by held-out KL.", of=("auto", "gptq", "search", "nearest", "distil")
    )
    calibration_tokens: int = setting(8192, "Most tokens of samples, and as many of general text.", 16)
    keep_dense: tuple[str, ...] = setting((), "Layers left in BF16: names, their prefixes or glob patterns.")
    max_dense_share: float = setting(
        0.25, "Most of the weights that stay in BF16 to pass the gate; 0 for none.", 0, 0.9
    )
    min_agreement: float | None = setting(None, "Gate: least share of equal answers. Unset: 0.9; chat, 0.7.", 0, 1)
    max_kl: float | None = setting(None, "Gate: most mean KL from BF16, in nats. Unset: 0.1; chat, 0.3.", 0)
    min_psnr: float = setting(20.0, "Gate: least PSNR of FP4's pictures against BF16's, in dB.", 0)
    distilled: str | None = setting(None, "A distilling run whose weights to take. Unset: the command trains one.")


@dataclass(frozen=True)
class DistilSettings:
    calibration_tokens: int = fixed(24576, "Tokens on which the first codes are calibrated.", 16)
    text_tokens: int = fixed(128, "Most tokens that the teacher writes for one row.", 2)
    keep_dense: tuple[str, ...] = fixed((), "Layers left in BF16. `quant.method=distil` passes `quant.keep_dense` on.")


@dataclass(frozen=True)
class EngineSettings:
    activations: str = setting(
        "bf16", "The inputs of matmuls, where the hardware gains by it; `fp8` is for FP4.", of=("bf16", "fp32", "fp8")
    )
    threads: int | None = setting(None, "CPU threads of a replica. Unset: its share of the cores, by who is busy.", 1)
    prefix_cache_mb: int | None = setting(None, "Cache of prefixes; 0 for none. Unset: 256; on a GPU, more.", 0)
    option_cache: int = setting(8192, "Options whose vectors the `joint` head keeps.", 0)
    fused_gemm: bool | None = setting(None, "GPU: the fused FP4 matmul. Unset: on, if it passes its check at load.")
    tree_kernel: bool | None = setting(None, "GPU: the attention kernels and fused layers. Unset: likewise.")
    cuda_graphs: bool | None = setting(None, "GPU: CUDA graphs over those fused layers. Unset: likewise.")
    name: str = setting("seatrial", "What generates a chat model's replies.", of=("seatrial", "vllm"))


@dataclass(frozen=True)
class ServeSettings:
    host: str = setting("127.0.0.1", "Address of the endpoint. Any but loopback needs `SEATRIAL_API_KEY`.")
    port: int = setting(8000, "Port of the endpoint.", 1, 65535)
    jobs_port: int | None = setting(None, "Port of Ray's job API. Unset: 8265, or the next free one.", 1, 65535)
    gateways: int = setting(1, "Replicas of the gateway, behind that one port.", 1, 16)
    default_model: str | None = setting(None, "What `jev-latest` means. Unset: the name deployed last.")
    allowed_folders: tuple[str, ...] = setting(
        (), "Where models submitted over HTTP may lie, besides `SEATRIAL_HOME/runs`."
    )
    replicas: str = setting("1", "Replicas of a submission: a number, or a range such as `1-4` to autoscale.")
    gpus: float | None = setting(None, "A replica's share of a GPU, or vLLM's GPUs. Unset: by its memory.", 0, 64)
    batch_tokens: int | None = setting(
        None, "Tokens in a batch; a longer request runs alone. Unset: 512; GPU, 8,192.", 1
    )
    queue: int = setting(32, "Unanswered requests for each replica, above which the answer is 429.", 1, 1024)
    start_timeout_s: float = setting(600.0, "How long replicas may take to start, or a cluster to add a GPU.", 1)

    @property
    def replica_range(self) -> tuple[int, int]:
        fewest, _, most = self.replicas.partition("-")
        return int(fewest), int(most or fewest)

    @property
    def queue_limit(self) -> int:
        return self.queue * self.replica_range[1]


@dataclass(frozen=True)
class StressSettings:
    rate: float | None = setting(None, "Requests a second. Unset: 4, or for chat 2 / `chat.best_of`.", 0.01, 10_000)
    requests: int = setting(60, "Requests measured in the first round.", 1, 100_000)
    warmup: int = setting(5, "Requests sent first and not measured.", 0, 10_000)
    max_requests: int = setting(600, "An inconclusive check gathers more, up to this many.", 1, 100_000)
    timeout_s: float = setting(30.0, "A request that takes longer has failed.", 0.001, 3600)
    inputs: str | None = setting(None, "JSON Lines of requests to send. Unset: the model's validation inputs.")
    prompt_tokens: int | None = setting(None, "Each request's text is repeated or cut to this length.", 1, 1 << 18)
    reply_tokens: int | None = setting(None, "Chat: the exact length of each reply. Unset: up to 16.", 1, 1 << 18)


@dataclass(frozen=True)
class QualitySettings:
    data: str | None = setting(None, "Labelled file for the quality gate. Unset: the run's validation rows.")
    min: float | None = setting(None, "Gate: least score of a new submission.", 0, 1)
    max_drop: float | None = setting(0.02, "Gate: most that it may score below the incumbent; `null` for none.", 0, 1)


@dataclass(frozen=True)
class SloSettings:
    p50_ms: float | None = setting(None, "Limit on the median latency.", 0)
    p95_ms: float | None = setting(2000.0, "Limit on the 95th percentile.", 0)
    p99_ms: float | None = setting(None, "Limit on the 99th percentile.", 0)
    ttft_p50_ms: float | None = setting(None, "Limit on the median time to a reply's first token.", 0)
    ttft_p95_ms: float | None = setting(None, "Limit on its 95th percentile.", 0)
    itl_p50_ms: float | None = setting(None, "Limit on the median of a reply's mean time between tokens.", 0)
    itl_p95_ms: float | None = setting(None, "Limit on its 95th percentile.", 0)
    p50_ratio: float | None = setting(None, "Limit on the median, as a multiple of the incumbent's.", 0)
    p95_ratio: float | None = setting(None, "Limit on the 95th percentile, as a multiple of the incumbent's.", 0)
    error_rate: float = setting(0.01, "Limit on the share of requests that fail.", 0, 1)


@dataclass(frozen=True)
class RolloutSettings:
    steps: int = setting(4, "Steps to full traffic beside an incumbent, each doubling the weight; 0 for none.", 0, 16)
    step_s: float = setting(60.0, "Least length of a step.", 0.1)
    replace: bool = setting(False, "Take over from older submissions of this name and precision, and retire them.")


@dataclass(frozen=True)
class WatchSettings:
    period_s: float | None = setting(600.0, "Time between the checks of a deployed submission; `null` for none.", 0.1)
    duty: float = setting(0.2, "Most of the time that scheduled checks may fill, while they pass.", 0.001, 1)
    failures: int = setting(2, "Failed checks in a row that deactivate a submission.", 1)
    keep_last: bool = setting(True, "Flag the last live submission of a name, and keep it serving.")
    dry_run: bool = setting(False, "Only flag what would be deactivated, rolled back or torn down.")
    retention_s: float | None = setting(604800.0, "Time after which an inactive submission is torn down.", 0)
    vote_alpha: float = setting(0.05, "Chance that votes ever deactivate one of equally liked models.", 0, 0.5)
    webhook: str | None = setting(None, "URL that is sent each change of status and each flag, as JSON.")


@dataclass(frozen=True)
class Settings:
    recipe: str = fixed("decision", "The recipe that a YAML file builds on.")
    name: str | None = setting(None, "The name that requests ask for. Unset: the recipe's or the model's.")
    kind: str | None = setting(None, "The kind of a submitted model whose folder does not say.")
    precision: str | None = setting(
        None, "Unset: `run` submits both, `submit` the model as it is.", of=("bf16", "fp4", "both")
    )
    out: str | None = setting(None, "Folder or `s3://` URL for results. Unset: under `SEATRIAL_HOME`.")
    sweep: bool = setting(False, "`stress`: find the highest rate that holds the SLO.")
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    dpo: DpoSettings = field(default_factory=DpoSettings)
    rl: RlSettings = field(default_factory=RlSettings)
    chat: ChatSettings = field(default_factory=ChatSettings)
    image: ImageSettings = field(default_factory=ImageSettings)
    fusion: FusionSettings = field(default_factory=FusionSettings)
    quant: QuantSettings = field(default_factory=QuantSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    serve: ServeSettings = field(default_factory=ServeSettings)
    stress: StressSettings = field(default_factory=StressSettings)
    quality: QualitySettings = field(default_factory=QualitySettings)
    slo: SloSettings = field(default_factory=SloSettings)
    rollout: RolloutSettings = field(default_factory=RolloutSettings)
    watch: WatchSettings = field(default_factory=WatchSettings)
    decision: DecisionSettings = field(default_factory=DecisionSettings)
    predict: PredictSettings = field(default_factory=PredictSettings)
    distil: DistilSettings = field(default_factory=DistilSettings)
    tune: TuneSettings = field(default_factory=TuneSettings)

    def with_values(self, values: Mapping[str, object]) -> "Settings":
        """Returns a copy with these dotted keys changed.

        Values from a user go through `conf.load`, which checks them.
        """
        settings = self
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            changes = {section: replace(getattr(settings, section), **{name: value})} if section else {name: value}
            settings = replace(settings, **changes)
        return settings
