"""`resolve`: from the user's flags to a run's settings, with every default filled in."""

import datetime
from copy import copy
from typing import Any, TypeVar

from rlhf.data.sources import import_file
from rlhf.flags.groups import ADAPTER_SHAPE, EvalFlags, ModelFlags, SamplingFlags, TrainingFlags
from rlhf.flags.values import complete, is_shared, resumed_record
from rlhf.messages import UserError, notice
from rlhf.pretrained.source import Source, position_limit

F = TypeVar("F", bound=ModelFlags)
SIZE_7B = 4096 * 32  # width × depth
SMALLEST = 4096  # about distilgpt2's size, below which the learning rate rises no further
LORA_FACTOR = 10


def resolve(args: F) -> F:
    """A frozen copy of the flags, checked, with the defaults that depend on the model."""
    args = copy(args)
    vars(args)["is_frozen"] = False
    fill_in(args)
    args.is_frozen = True
    return args


def fill_in(args: ModelFlags, trains_on_samples: bool = False) -> None:
    """Resolve in place, unless these flags are the result of `resolve`."""
    if args.is_frozen:
        return
    complete(args)
    import_file.cache_clear()
    source = args.source = Source.find(args, args.model_name_or_path, args.peft_path, args.revision)
    config = source.config()
    source.own_tokenizer = source.load_tokenizer(args.tokenizer_name_or_path)
    source.positions = position_limit(config, source.own_tokenizer.tokenizer)
    fit_lengths(args, source.positions, trains_on_samples or args.trains_on_samples)
    args.template_date = checked_date(args.template_date or str(datetime.date.today()))
    if isinstance(args, EvalFlags):
        args.has_exact_eval_count = is_set(args, "num_eval_prompts")
    if isinstance(args, TrainingFlags):
        fill_in_training(args, source, config)
    else:  # a model is sampled as its run sampled it
        for name, value in source.sampling().items():
            if name in args.filled and not is_set(args, name):
                setattr(args, name, value)
    args.filled = {name: (x, getattr(args, name)) for name, (x, _) in args.filled.items()}


def is_set(args: ModelFlags, name: str) -> bool:
    """Whether the user has given a flag, or the script has changed its default."""
    shared = (group() for group in type(args).__mro__ if is_shared(group))
    stock = next((flags for flags in shared if hasattr(flags, name)), type(args))
    return name in args.given or getattr(args, name) != getattr(stock, name)


def fill_in_training(args: TrainingFlags, source: Source, config: Any) -> None:
    if not resumed_record(args):  # which keeps its own
        adopt_saved_heads(args, source, config)
    if args.learning_rate is None:
        args.learning_rate = learning_rate(args.learning_rate_at_7b, config, args.use_peft)
    if getattr(config, "quantization_config", None) and "merge_lora" not in args.given:
        args.merge_lora = False  # nothing can be merged into weights that are stored quantized
    ignored = sorted(args.given & set(ADAPTER_SHAPE) - {"lora_dropout"})
    if ignored and args.use_peft and source.adapter:
        notice(f"--{', --'.join(ignored)}: no effect, as {source.adapter} keeps its own")


def adopt_saved_heads(args: TrainingFlags, source: Source, config: Any) -> None:
    """Saved ILQL heads train further, so the flags take their shape, if the script has them."""
    saved = source.ilql_flags()
    for name, value in saved.items():
        if name not in args.filled:
            continue
        if name not in args.given:
            setattr(args, name, value)
        given = getattr(args, name)
        if name == "head_width":
            given = given or 2 * config.get_text_config().hidden_size
        if given != value and name != "entropy_scaling":  # which is not part of the shape
            raise UserError(
                f"the heads in {source.name} have --{name} {value}. Drop the flag to train them "
                "further. For new heads, start from a copy of the folder without heads.safetensors."
            )


def checked_date(text: str) -> str:
    try:
        return str(datetime.date.fromisoformat(text))
    except ValueError:
        raise UserError(f"--template_date {text} is no date. Write it as 2025-12-31.") from None


def learning_rate(at_7b: float, config: Any, lora: bool) -> float:
    """Inversely to width × depth: Adam moves every weight as far, and their effects add up."""
    text = config.get_text_config()
    size = getattr(text, "hidden_size", 0) * getattr(text, "num_hidden_layers", 0) or SIZE_7B
    rate = at_7b * SIZE_7B / max(size, SMALLEST) * (LORA_FACTOR if lora else 1)
    return float(f"{rate:.2g}")


def prompt_room(args: ModelFlags, limit: int) -> int:
    """The tokens that a prompt to sample from may have."""
    free = limit - args.max_new_tokens if isinstance(args, SamplingFlags) else limit
    return args.max_prompt_length or min(args.max_length or limit, free)


def fit_lengths(args: ModelFlags, limit: int, trains_on_samples: bool = False) -> None:
    """Fit the lengths to the model's `limit` and to each other.

    One that was given and does not fit is refused. A script's own is lowered, with a notice.
    """

    def lower(name: str, value: int, reason: str) -> None:
        if name in args.given or value < 1:
            raise UserError(f"--{name} {getattr(args, name)} does not fit {reason}. Lower it.")
        notice(f"--{name} goes from {getattr(args, name)} to {value}, to fit {reason}")
        setattr(args, name, value)

    if (args.max_length or 0) > limit:
        lower("max_length", limit, f"the model's {limit} positions")
    length = args.max_length = args.max_length or limit
    positions = f"the model's {limit} positions" if length == limit else f"--max_length {length}"
    if (args.max_prompt_length or 0) >= length:
        lower("max_prompt_length", length // 2, f"{positions} with an answer")
    if not isinstance(args, SamplingFlags):
        return

    room = length if trains_on_samples else limit
    answer_wins = "max_new_tokens" in args.given and "max_prompt_length" not in args.given
    prompt = args.max_prompt_length or (1 if answer_wins else length // 2)  # at the least
    if (excess := prompt + args.max_new_tokens - room) > 0:
        in_room = f"in the {room} tokens that a sequence may have"
        if answer_wins and excess < prompt:
            lower("max_prompt_length", prompt - excess, f"with --max_new_tokens {in_room}")
        else:
            lower("max_new_tokens", args.max_new_tokens - excess, f"with a prompt {in_room}")
    if trains_on_samples:
        args.max_prompt_length = prompt_room(args, room)
        if not args.reply_fn:  # a conversation may use all the room
            args.max_length = args.max_prompt_length + args.max_new_tokens
