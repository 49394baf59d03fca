"""The shared flags, one dataclass for each group of `--help`. A script adds its own by subclassing.

A subclass that only changes a default keeps the flag's help and checks.
"""

import re
from dataclasses import dataclass
from typing import Any, cast

from rlhf.flags.base import Flags, Function, RowSource, flag, require
from rlhf.flags.rewards import ScoringFlags
from rlhf.messages import UserError, n_ranks, notice

LOGGED_ROLLOUTS = 8
MIN_EVAL_SAMPLES = 64


# fmt: off
@dataclass
class ModelFlags(Flags):
    """model"""

    model_name_or_path: str = flag("", "hub name, model folder or adapter folder",
                                   aliases=["model_name"])
    tokenizer_name_or_path: str | None = flag(None, "use this tokenizer, and not the model's own",
                                              may_change=True)
    peft_path: str | None = flag(None, "a LoRA adapter to load on top of the model")
    torch_dtype: str = flag("auto", "compute dtype. auto uses 16 bits if that is faster here and "
                            "accurate enough for the model",
                            choices=["auto", "bfloat16", "float16", "float32"])
    device: str = flag("auto", "device type", choices=["auto", "cpu", "cuda", "mps"],
                       may_change=True)
    load_in_8bit: bool = flag(False, "quantize frozen weights to 8 bits with bitsandbytes")
    load_in_4bit: bool = flag(False, "quantize frozen weights to NF4 with bitsandbytes")
    trust_remote_code: bool = flag(False, "allow the model's own Python code to run",
                                   may_change=True)
    cache_dir: str | None = flag(None, "folder for downloads and tokenized data", may_change=True)
    template_name: str = flag("auto", "chat template: auto, model, none, alpaca, vicuna, hh, "
                              "zephyr, chatml or a Jinja file", path=True, may_change=True)
    max_length: int | None = flag(None, "maximum tokens in a prompt plus its answer. Default: the "
                                  "model's limit", at_least=2)
    max_prompt_length: int | None = flag(None, "truncate a prompt to this many tokens if needed. "
                                         "Default: half of --max_length or, for sampling, all "
                                         "that fit", aliases=["max_source_length"], at_least=1)
    rename_columns: list[str] = flag([], "OLD=NEW renames a column. OLD may be a path, such as "
                                     "turns.0", commas=True, may_change=True)
    seed: int = flag(0, "random seed of the split, the batches and the samples", at_least=0,
                     below=2**32)
    revision: str | None = flag(None, "the model's branch, tag or commit on the hub")
    encoding: str | None = flag(None, "encoding of text files that are not UTF-8, such as cp1250",
                                may_change=True)
    chat_template_kwargs: str | None = flag(None, "variables of the chat template, as JSON, such "
                                            'as {"enable_thinking": false}', may_change=True)
    template_date: str | None = flag(None, "YYYY-MM-DD, for a template that writes the date. "
                                     "Default: the day the run began", may_change=True)

    source = cast(Any, None)  # not a flag: where `resolve` has found the model's files
    # The loaders also read these, which only some groups or scripts declare as flags.
    max_steps = reply_fn = reward_input = cast(Any, None)
    reward_column, nll_on_prompt = "reward", False
    has_grad_scaler = True  # as good as having one, if nothing trains
    trains_on_samples = False  # not a flag: if set, a prompt and its sample must fit --max_length

    def check(self) -> None:
        super().check()
        if not self.model_name_or_path:
            raise UserError("no model. Give --model_name_or_path, or a --config from recipes/.")
        self.exclusive("load_in_8bit", "load_in_4bit")
        if self.load_in_8bit or self.load_in_4bit:
            require("bitsandbytes", "quantization")
            require("accelerate", "quantization")
        for pair in self.rename_columns:
            if "=" not in pair:
                raise UserError(f"--rename_columns takes OLD=NEW, not {pair!r}.")


@dataclass
class TuningFlags(ModelFlags):
    """which weights train"""

    use_peft: bool = flag(False, "train a LoRA adapter instead of every weight")
    lora_rank: int = flag(32, "LoRA's rank", at_least=1)
    lora_alpha: float = flag(32.0, "LoRA's update is scaled by alpha / rank", above=0)
    lora_dropout: float = flag(0.0, "dropout on the adapter's input; PPO and GRPO turn it off",
                               at_least=0, below=1)
    target_modules: list[str] = flag([], "layers that get LoRA. Default: every linear layer of "
                                     "the transformer blocks", commas=True)
    modules_to_save: list[str] = flag([], "modules to train in full, as well as the adapter",
                                      commas=True)
    merge_lora: bool | None = flag(None, "save the merged model instead of the adapter. Default: "
                                   "true if LoRA is the script's default and --use_peft is absent",
                                   may_change=True)
    num_layers_unfrozen: int = flag(-1, "train only the last N blocks. -1: the whole model",
                                    at_least=-1)
    gradient_checkpointing: bool = flag(False, "recompute each block in the backward pass, to "
                                        "save memory", may_change=True)
    fused_logprobs: bool = flag(True, "compute log-probs without storing all the logits",
                                may_change=True)
    ignore_router_loss: bool = flag(False, "train a mixture of experts without the auxiliary loss "
                                    "that its config asks for", may_change=True)
    compile: bool = flag(False, "run each block through torch.compile", may_change=True)

    has_grad_scaler = False  # not a flag: a script that scales its loss sets it, to allow float16

    def check(self) -> None:
        super().check()
        if self.torch_dtype == "float16" and not self.has_grad_scaler:
            raise UserError("float16 gradients underflow without loss scaling. Train with "
                            "--torch_dtype bfloat16 or float32, or give the script a GradScaler "
                            "and has_grad_scaler = True, as train_sft.py has.")
        by_default = self.use_peft and "use_peft" not in self.given
        if by_default and self.num_layers_unfrozen >= 0:
            self.use_peft = by_default = False
        if self.merge_lora is None:  # a user who did not ask for an adapter gets a whole model
            self.merge_lora = by_default and self.max_steps != 0
        if self.use_peft and self.num_layers_unfrozen >= 0:
            raise UserError("--use_peft and --num_layers_unfrozen both choose what trains. "
                            "Give only one of them.")
        for name in ("load_in_8bit", "load_in_4bit", "merge_lora"):
            if getattr(self, name) and not self.use_peft:
                raise UserError(f"--{name} works only with LoRA. Add --use_peft, or drop it.")
        if not self.use_peft and (unused := sorted(self.given & set(ADAPTER_SHAPE))):
            notice(f"--{', --'.join(unused)}: no effect without --use_peft")


ADAPTER_SHAPE = ("lora_rank", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save")


@dataclass
class DataFlags(Flags):
    """data"""

    # A resumed run compares the tokens themselves, so the flags that name them may change.
    dataset_name: str | None = flag(None, "a hub data set, or a data set folder",
                                    aliases=["dataset", "data_name"], may_change=True)
    dataset_config_name: str | None = flag(None, "the data set's configuration", may_change=True)
    train_file: RowSource | None = flag(None, "a file, folder or glob; or FILE.py:NAME of a "
                                        "function that returns rows", aliases=["train_file_dir"],
                                        path=True, may_change=True)
    validation_file: RowSource | None = flag(None, "rows to evaluate on", path=True,
                                             may_change=True, aliases=["validation_file_dir"])
    validation_split_percentage: float | None = flag(None, "percentage of the prompts to hold "
                                                     "out if there is no validation data. "
                                                     "Default: 5, or more for a small file",
                                                     at_least=0, below=100)
    max_skipped_percentage: float = flag(50.0, "stop if more than this percentage of the rows "
                                         "cannot be used", at_least=0, at_most=100,
                                         may_change=True)
    max_train_samples: int | None = flag(None, "train on only the first N examples", at_least=1)
    max_eval_samples: int | None = flag(None, "evaluate on at most N examples", at_least=1)
    preprocessing_num_workers: int = flag(0, "number of processes that tokenize. Default: one for "
                                          "each core, for large data on Linux", at_least=1,
                                          may_change=True)
    preview: int = flag(0, "print N examples as the model will see them, and exit", at_least=0,
                        may_change=True)

    def check(self) -> None:
        super().check()
        self.exclusive("dataset_name", "train_file")


@dataclass
class OptimizerFlags(Flags):
    """optimizer"""

    batch_size: int = flag(0, "examples in a step, over all ranks. Default: per-device batch size "
                           "× accumulation steps × ranks", at_least=1)
    per_device_train_batch_size: int = flag(8, "one rank's part of --batch_size", at_least=1,
                                            may_change=True)
    gradient_accumulation_steps: int = flag(1, "multiplies the default --batch_size", at_least=1,
                                            may_change=True)
    micro_batch_tokens: int = flag(0, "tokens in one forward pass. It changes memory use, but not "
                                   "the result. Default: 4,096 or, on a GPU, as many as fit",
                                   at_least=1, may_change=True)
    max_steps: int | None = flag(None, "number of steps, in place of --num_train_epochs. 0: only "
                                 "evaluate", at_least=0, may_change=True)
    num_train_epochs: float = flag(1.0, "passes over the data. If given, it replaces the default "
                                   "--max_steps", above=0, may_change=True)
    learning_rate: float = flag(None, "peak learning rate. Default: chosen for the weights that "
                                "train, and printed at the start", at_least=0)
    lr_scheduler_type: str = flag("constant", "learning rate schedule after the warm-up",
                                  choices=["constant", "linear", "cosine"])
    warmup_steps: int = flag(0, "steps of linear warm-up", at_least=0)
    weight_decay: float = flag(0.0, "AdamW's weight decay; not applied to biases or norms",
                               at_least=0)
    adam_beta1: float = flag(0.9, "AdamW's β1", at_least=0, below=1)
    adam_beta2: float = flag(0.999, "AdamW's β2", at_least=0, below=1)
    max_grad_norm: float = flag(1.0, "clip the gradient's norm to this. 0: off", at_least=0)
    shard_optimizer: bool = flag(False, "divide AdamW's state over the ranks (ZeRO stage 1)",
                                 may_change=True)

    learning_rate_at_7b = 1e-5  # not a flag: `resolve` scales it to the model, and to LoRA

    def check(self) -> None:
        super().check()
        if "num_train_epochs" in self.given and "max_steps" not in self.given:
            self.max_steps = None  # or the script's default would override the epochs
        product = self.per_device_train_batch_size * self.gradient_accumulation_steps * n_ranks()
        self.batch_size = self.batch_size or product
        if "per_device_train_batch_size" in self.given and self.batch_size != product:
            raise UserError(f"--batch_size is {self.batch_size}, but --per_device_train_batch_size "
                            f"× accumulation × ranks is {product}. Give only one of them.")
        if self.gradient_accumulation_steps > 1 and self.batch_size != product:
            notice("--gradient_accumulation_steps does not multiply a given --batch_size. "
                   "To save memory, lower --micro_batch_tokens.")
        if self.batch_size < n_ranks():
            notice(f"a step has {self.batch_size} rows for {n_ranks()} ranks, so some will idle")


@dataclass
class RunFlags(Flags):
    """run"""

    output_dir: str = flag("", "folder for the model and logs. Default: a new one in outputs/",
                           may_change=True)
    overwrite_output_dir: bool = flag(False, "replace an earlier result in --output_dir",
                                      may_change=True)
    resume: bool = flag(False, "continue from the newest checkpoint, if there is one",
                        may_change=True)
    save_steps: int = flag(0, "save a checkpoint every N steps. 0 keeps only the rolling "
                           "checkpoint", at_least=0, may_change=True)
    save_total_limit: int | None = flag(None, "keep only the newest N checkpoints", at_least=1,
                                        may_change=True)
    eval_steps: int = flag(0, "evaluate every N steps. 0: only at the start and the end",
                           at_least=0, may_change=True)
    report_to: str = flag("none", "where to log, as well as metrics.jsonl",
                          choices=["none", "tensorboard", "wandb"], aliases=["log_with"],
                          may_change=True)
    save_minutes: float = flag(30.0, "save a rolling checkpoint every N minutes. It is deleted "
                               "when the run finishes. 0: off", at_least=0, may_change=True)
    save_dtype: str = flag("float32", "dtype of the final model. Checkpoints stay in float32",
                           choices=["float32", "bfloat16", "float16"], may_change=True)

    def check(self) -> None:
        super().check()
        if self.resume and not self.output_dir:
            raise UserError("--resume needs the --output_dir of the run.")
        if self.report_to != "none":
            require(self.report_to, f"--report_to {self.report_to}")


@dataclass
class SamplingFlags(Flags):
    """sampling"""

    max_new_tokens: int = flag(256, "maximum tokens in a sampled answer",
                               aliases=["max_target_length"], at_least=1)
    temperature: float = flag(1.0, "sampling temperature. 0: greedy", at_least=0)
    top_k: int = flag(0, "sample from only the k most likely tokens. 0: off", at_least=0)
    top_p: float = flag(1.0, "nucleus sampling. 1: off", above=0, at_most=1)
    stop_sequences: list[str] = flag([], "strings that end an answer")
    reply_fn: Function | None = flag(None, "FILE.py:NAME of fn(messages, **columns). It replies to "
                                     "each of the model's turns, or returns None to end", path=True)
    max_turns: int = flag(8, "maximum turns of the model with --reply_fn", at_least=1)
    sampling_batch_size: int = flag(0, "sequences sampled at a time. It changes memory use, but "
                                    "not the result. Default: 32 or, on a GPU, as many as fit",
                                    at_least=1, may_change=True)

    def check(self) -> None:
        super().check()
        if "" in self.stop_sequences:
            raise UserError("an empty stop sequence would end every sample at once. Remove it.")
        for stop in (stop for stop in self.stop_sequences if re.search(r"\\[nrt]", stop)):
            notice(f"the stop sequence {stop} has a literal backslash, so it may not match. For a "
                   "new line, write $'\\n' in a shell, or \"\\n\" in a --config file.")


@dataclass
class EvalFlags(Flags):
    """evaluation and logged samples"""

    eval_prompts_file: RowSource | None = flag(None, "prompts to sample from in evaluations. "
                                               "Default: the held-out prompts", path=True,
                                               may_change=True)
    num_eval_prompts: int = flag(4, "prompts to sample from in an evaluation. If this is not "
                                 "given, all of --eval_prompts_file are used, and a reward gets "
                                 f"at least {MIN_EVAL_SAMPLES} samples", at_least=0,
                                 may_change=True)
    eval_temperature: float | None = flag(None, "temperature of evaluations. 0: greedy. Default: "
                                          "--temperature", at_least=0, may_change=True)
    num_logged_rollouts: int = flag(LOGGED_ROLLOUTS, "samples of each step to write to "
                                    "rollouts.jsonl, if the script writes it", at_least=0,
                                    may_change=True)

    has_exact_eval_count = False  # not a flag: true if the user or script set num_eval_prompts
# fmt: on


@dataclass
class InferenceFlags(ScoringFlags, SamplingFlags, ModelFlags):
    pass


@dataclass
class TrainingFlags(RunFlags, OptimizerFlags, DataFlags, TuningFlags):
    def check(self) -> None:
        super().check()
        only_evaluates = self.max_steps == 0 and self.validation_file
        if not (self.dataset_name or self.train_file or only_evaluates):
            raise UserError(
                "no data. Give --train_file or --dataset_name, or --config with one of recipes/."
            )


@dataclass
class GenerativeFlags(ScoringFlags, EvalFlags, SamplingFlags, TrainingFlags):
    """For scripts that train a language model, and so can sample from it."""
