"""Compare every causal family of transformers, as a tiny random model, with transformers itself.

python -m tests.families              # all of them
python -m tests.families llama mamba  # some
"""

import contextlib
import copy
import io
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from rlhf.batch import Example, Sequence
from rlhf.fast.decoders import Decoder, choose_decoder
from rlhf.flags import TrainingFlags
from rlhf.generate import Sampling, generate
from rlhf.messages import UserError, first_line
from rlhf.pretrained import load_policy, new_reward_model
from rlhf.pretrained.save import save_model
from rlhf.pretrained.source import Source

# Models that also read images and that AutoModelForCausalLM does not open.
WITH_VISION = """mistral3 mistral4 llava aya_vision cohere2_vision idefics3 smolvlm internvl lfm2_vl
    qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe""".split()
FAMILIES = sorted({*CAUSAL, *(name for name in WITH_VISION if name in hf.CONFIG_MAPPING)})
VOCABULARY, LAYERS, MAX_PARAMETERS = 64, 4, 3_000_000
TOLERANCE = 1e-4
UNREAD = "mtp.unread.weight"  # a tensor in every starting folder, which transformers does not load
# Each size, and the names under which configs have it. Anything that depends on the position
# changes at 24 tokens, between the short sequences below and the long one.
SIZES = {
    0: "pad_token_id num_nextn_predict_layers num_kv_shared_layers",
    1: """bos_token_id eos_token_id decoder_start_token_id n_group topk_group n_groups depth
        mamba_n_groups mamba_ngroups first_k_dense_replace n_shared_experts num_dense_layers""",
    2: """num_key_value_heads num_experts_per_tok num_experts_per_token moe_topk moe_k
        top_k_experts linear_num_key_heads num_global_key_value_heads o_groups zero_expert_num""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads linear_num_heads rotary_dim mamba_dt_rank time_step_rank""",
    8: """state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size mamba_n_heads
        mamba_num_heads qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input laurel_rank
        linear_key_head_dim linear_value_head_dim linear_head_dim block_multiple_of""",
    16: """head_dim global_head_dim v_head_dim kv_channels mamba_d_head mamba_head_dim kv_lora_rank
        q_lora_rank o_lora_rank index_head_dim""",
    24: "floor_scale original_max_position_embeddings index_topk keep_window_size",
    32: "index_n_heads",  # with few, its ReLU leaves many scores tied at zero
    48: """intermediate_size intermediate_size_mlp moe_intermediate_size ffn_dim ffn_hidden_size dff
        shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size
        expert_ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dense_intermediate_size""",
    VOCABULARY: """vocab_size vocab_size_per_layer_input hidden_size n_embd d_model embed_dim
        word_embed_proj_dim embedding_size attention_hidden_size lru_width out_hidden_size
        vision_output_dim projector_input_dim projector_output_dim position_embedding_size
        projector_hidden_size alignment_intermediate_size output_proj_dims emb_dim""",
    128: "mamba_d_ssm max_position_embeddings n_positions max_seq_len",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
SMALL = {name: size for size, names in [*SIZES.items(), (LAYERS, DEPTHS)] for name in names.split()}
WINDOWS = ("sliding_window", "attention_chunk_size", "attention_window_size", "window_size")
SMALL |= dict.fromkeys(WINDOWS, 56)  # just longer than any sequence, so that the model may pack
NOT_DERIVED = """head_dim pad_token_id num_key_value_heads n_routed_experts n_shared_experts
    num_experts_per_tok""".split()  # set even where the default is None
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 24}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}  # type: ignore[dict-item]
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
# What the sizes above do not settle, by the config's `model_type`.
SPECIAL: dict[str, dict[str, Any]] = {
    "phi3": {"rope_parameters": LONGROPE},
    "phimoe": {"rope_parameters": LONGROPE | {"short_mscale": 1.0, "long_mscale": 1.3}},
    "zamba2": {"mamba_headdim": 16, "hybrid_layer_ids": [1, 3], "attention_hidden_size": 128},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "qwen2_vl_text": MROPE,
    "qwen2_5_vl_text": MROPE,
}
# Checks that fail for a fault of the other library. They run all the same.
THEIR_FAULTS = {
    ("laguna", "lora"): "peft garbles the names of the shared experts' adapters as it loads them",
    ("youtu", "export"): "transformers zeroes the pad token's embedding as it loads the model",
}

# No token comes twice: sparse attention would break the tie between two equal keys at random.
TOKENS = [2 + 7 * i % 61 for i in range(61)]
LONG, SHORT, OTHER = [*TOKENS[:49], 1], [*TOKENS[-8:], 1], [*TOKENS[10:15], 1]
EXAMPLES = [
    Example([Sequence.join(LONG[:20], LONG[20:])]),
    Example([Sequence.join(SHORT[:4], SHORT[4:]), Sequence.join(SHORT[:4], OTHER)]),
]


class TooLarge(Exception):
    pass


def small_settings(config: Any) -> dict[str, Any]:
    """The arguments that shrink a default config, with every kind of layer that it has."""
    settings: dict[str, Any] = {"initializer_range": 0.1}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, hf.PreTrainedConfig):
            settings[name] = small_settings(value) | {"model_type": value.model_type}
        elif name in SMALL and (isinstance(value, int) or name in NOT_DERIVED):
            settings[name] = SMALL[name]
        elif isinstance(value, list) and len(value) == depth and "ids" not in name:
            kinds = list(dict.fromkeys(map(SMALL.get, [name] * depth, value)))
            settings[name] = (kinds * LAYERS)[:LAYERS]
        elif name == "rope_parameters" and "original_max_position_embeddings" in (value or {}):
            settings[name] = value | {"original_max_position_embeddings": 24}
    if getattr(config, "kv_lora_rank", None):  # latent attention has no grouped heads
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    return settings | copy.deepcopy(SPECIAL.get(config.model_type, {}))


def auto_class(config: Any) -> Any:
    """The class that a published checkpoint of this kind has: with its vision encoder, if any."""
    whole = type(config) in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return hf.AutoModelForImageTextToText if whole else hf.AutoModelForCausalLM


def save_tiny(family: str, folder: Path, **settings: Any) -> Path:
    settings = small_settings(hf.AutoConfig.for_model(family)) | settings
    config = hf.AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        if auto_class(config).from_config(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
            raise TooLarge(f"it has more than {MAX_PARAMETERS} parameters")
    torch.manual_seed(0)
    net = auto_class(config).from_config(config)
    for parameter in net.parameters():
        if not parameter.any():  # a weight left at zero would hide a whole branch
            torch.nn.init.normal_(parameter, std=0.1)
    net.save_pretrained(folder)
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    weights[UNREAD] = torch.ones(3, dtype=torch.bfloat16)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer().save_pretrained(folder)
    if config.get_text_config() is not config:
        (folder / "preprocessor_config.json").write_text('{"size": 8}', encoding="utf-8")
    if not logits_of(plain(folder), LONG).isfinite().all():
        raise ValueError("its own logits are not finite")
    return folder


def tokenizer_of(folder: Path) -> Any:
    return Source.of(flags(folder)).load_tokenizer()


def tokenizer() -> Any:
    core = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="1", pad_token="0")


def plain(folder: Path, auto: Any = None) -> Any:
    auto = auto or auto_class(hf.AutoConfig.from_pretrained(folder))
    return auto.from_pretrained(folder)


@torch.no_grad()
def logits_of(net: Any, ids: list[int]) -> Tensor:
    return net(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def logprobs_of(net: Any) -> Tensor:
    """The answers' log-probs, each sequence alone."""
    parts = []
    for s in (sequence for example in EXAMPLES for sequence in example.sequences):
        logp = logits_of(net, s.ids)[:-1].log_softmax(-1)
        parts.append(logp[range(len(logp)), s.ids[1:]][s.is_answer[1:]])
    return torch.cat(parts)


def flags(folder: Path, **more: Any) -> TrainingFlags:
    common: dict[str, Any] = {"torch_dtype": "float32", "device": "cpu", "max_length": len(LONG)}
    return TrainingFlags(model_name_or_path=str(folder), **common | more)


def same(got: Tensor, want: Tensor) -> None:
    torch.testing.assert_close(got.detach(), want, atol=TOLERANCE, rtol=TOLERANCE)


def train_a_step(model: Any) -> None:
    output = model(model.collate(EXAMPLES))
    getattr(output, "logp", output).mean().backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data += 0.02 * parameter.grad.sign()


def check_logprobs(folder: Path, output: Path) -> str:
    policy = load_policy(flags(folder), tokenizer())
    same(policy(policy.collate(EXAMPLES)).logp, logprobs_of(plain(folder)))
    return "packed" if policy.can_pack(EXAMPLES) else "padded"


def check_sampler(folder: Path, output: Path) -> str:
    """With a short neighbour, and with one that passes position 24 as it grows."""
    policy, net = load_policy(flags(folder), tokenizer()), plain(folder)
    for prompts in ([SHORT, OTHER], [SHORT, LONG[:23]]):
        seen: list[Tensor] = []

        def record(logits: Tensor, hidden: Tensor, seen: list[Tensor] = seen) -> Tensor:
            seen.append(logits.log_softmax(-1))
            return logits

        samples = generate(policy, tokenizer(), prompts, [[0], [1]], Sampling(3, []), record)
        for i, (prompt, sample) in enumerate(zip(prompts, samples, strict=True)):
            for step in (0, 2):
                want = logits_of(net, prompt + sample.ids[:step])[-1].log_softmax(-1)
                same(seen[step][i], want)
    return "uncached" if choose_decoder(policy, len(SHORT)) is Decoder else "cached"


def check_lora(folder: Path, output: Path) -> str:
    import peft

    policy = load_policy(flags(folder, use_peft=True), tokenizer())
    train_a_step(policy)
    save_model(policy, tokenizer_of(folder), {}, output)
    stored = load_file(output / "adapter_model.safetensors")
    assert any(x.any() for name, x in stored.items() if "lora_B" in name), "nothing trained"
    opened = peft.PeftModel.from_pretrained(plain(folder), output)
    with torch.no_grad():
        same(policy(policy.collate(EXAMPLES)).logp, logprobs_of(opened))
    return "opens"


def check_reward(folder: Path, output: Path) -> str:
    model = new_reward_model(flags(folder), tokenizer(), "text")
    train_a_step(model)
    save_model(model, tokenizer_of(folder), {}, output)
    net = plain(output, hf.AutoModelForSequenceClassification)
    want = [logits_of(net, s.ids) for example in EXAMPLES for s in example.sequences]
    same(model(model.collate(EXAMPLES)), torch.stack(want))
    return "scores"


def check_export(folder: Path, output: Path, lora: bool = False) -> str:
    """The result is the starting folder, with only what training changed."""
    policy = load_policy(flags(folder, use_peft=lora), tokenizer())
    train_a_step(policy)
    save_model(policy, tokenizer_of(folder), {}, output, merge=True)
    for path in (path for path in folder.iterdir() if path.suffix != ".safetensors"):
        assert (output / path.name).read_bytes() == path.read_bytes(), f"{path.name} has changed"
    before, after = (load_file(f / "model.safetensors") for f in (folder, output))
    assert before.keys() == after.keys(), f"{sorted(before.keys() ^ after.keys())[:3]} came or went"
    assert torch.equal(before[UNREAD], after[UNREAD]) and after[UNREAD].dtype == torch.bfloat16
    with torch.no_grad():
        same(policy(policy.collate(EXAMPLES)).logp, logprobs_of(plain(output)))
    return "kept"


CHECKS: dict[str, Callable[[Path, Path], str]] = {
    "logprobs": check_logprobs,
    "sampler": check_sampler,
    "lora": check_lora,
    "reward": check_reward,
    "export": check_export,
    "merge": partial(check_export, lora=True),
}


def sweep(family: str, root: Path) -> dict[str, str]:
    """Each check's outcome. Text after a colon gives the reason."""
    try:
        folder = save_tiny(family, root / "model")
    except Exception as error:  # the sizes here do not suit it, which says nothing about `rlhf`
        return {"model": f"not built: {first_line(error)}"}
    results = {}
    for name, check in CHECKS.items():
        (root / name).mkdir()
        try:
            results[name] = check(folder, root / name)
        except UserError as error:
            results[name] = f"refused: {error}"
        except Exception as error:
            results[name] = f"FAILED: {type(error).__name__} {' '.join(str(error).split())[:200]}"
            if isinstance(error, AssertionError) and (family, name) in THEIR_FAULTS:
                results[name] = f"differs: {THEIR_FAULTS[family, name]}"
    return results


def main(families: list[str]) -> None:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    counts: Counter[tuple[str, str]] = Counter()
    for family in families:
        with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
            results = sweep(family, Path(root))
        print(family, *results.values(), sep=" | ", flush=True)
        counts.update((name, result.partition(":")[0]) for name, result in results.items())
    for (name, outcome), count in sorted(counts.items()):
        print(f"{name:10}{outcome:10}{count:4}")
    sys.exit(any(outcome == "FAILED" for _, outcome in counts))


if __name__ == "__main__":
    main(sys.argv[1:] or FAMILIES)
