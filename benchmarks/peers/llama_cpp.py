"""A decoding step of llama.cpp, whose `llama-batched-bench` must be on the path."""

import json
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM

from benchmarks import common


def write_gguf(model: str, dtype: str, path: Path) -> None:
    """A Llama's weights, for timing alone: it has no tokenizer, and its heads are not reordered."""
    net = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config, writer = net.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in net.named_parameters():
        rounds = weight.ndim == 2 and dtype == "bfloat16"
        kind = gguf.GGMLQuantizationType.BF16 if rounds else gguf.GGMLQuantizationType.F32
        values = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def step_seconds(path: Path, sequences: int, prompt: int, steps: int) -> float:
    """Without the prompts' time. Like our step, it gives every sequence's logits."""
    command = ["llama-batched-bench", "-m", path, "--output-format", "jsonl"]
    command += ["-t", torch.get_num_threads(), "-c", sequences * 256, "-pps"]
    command += ["-npl", sequences, "-npp", prompt, "-ntg", steps]
    return json.loads(common.execute(command)[0].splitlines()[-1])["t_tg"] / steps
