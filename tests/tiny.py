"""Tiny random models, tokenizers and data, all made here."""

import json
import random
from pathlib import Path

import torch
import transformers as hf
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

WORDS = "the a cat dog sat ran good bad film yes no sure hello he llo ok more red blue".split()
CORPUS = [
    " ".join(WORDS),
    "Human: Assistant: USER ASSISTANT user assistant system",
    "\n\n",
    "hello",
] * 9
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA |= {"num_key_value_heads": 2, "max_position_embeddings": 2048}
GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048}
FAMILIES = {
    "gpt2": GPT,
    "gptj": GPT | {"rotary_dim": 4},
    "gpt_neox": {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"},
    "llama": LLAMA,
    "qwen2": LLAMA,
    "phi": LLAMA,
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gemma2": LLAMA
    | {"head_dim": 8, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 1.0},
    "cohere": LLAMA | {"logit_scale": 0.3},
    "granite": LLAMA | {"logits_scaling": 3.0},
    "mistral": LLAMA | {"sliding_window": 4},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "opt": {"hidden_size": 32, "word_embed_proj_dim": 16, "ffn_dim": 48, "num_hidden_layers": 2}
    | {"num_attention_heads": 4},
    "gemma3": LLAMA | {"head_dim": 8},  # nested in a config with a vision encoder
    "bert": {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"}
    | {"max_position_embeddings": 64},
}


def tokenizer(kind="bytes", bos=False):
    """`bytes` is like GPT-2's, `pieces` like SentencePiece, and `bert` an encoder's."""
    if kind == "bert":
        letters = "abcdefghijklmnopqrstuvwxyz"
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ":", *WORDS, *letters]
        words = list(dict.fromkeys(words + [f"##{letter}" for letter in letters]))
        return hf.BertTokenizer(
            vocab={word: i for i, word in enumerate(words)}, model_max_length=64
        )
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=True)
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n"]
    options = {
        "initial_alphabet": alphabet,
        "special_tokens": ["</s>", "<s>"],
        "show_progress": False,
    }
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=400, **options))
    if bos:
        core.post_processor = processors.TemplateProcessing(
            "<s> $A", "<s> $A $B", special_tokens=[("<s>", 1)]
        )
    special = {"eos_token": "</s>", "pad_token": "</s>", "unk_token": "</s>"} | (
        {"bos_token": "<s>"} if bos else {}
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def model(family="gpt2", vocab_size=50, labels=None, **overrides):
    """A causal model or, with `labels`, a classifier. Biases are not left at zero."""
    settings = {"vocab_size": vocab_size, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    settings |= FAMILIES[family] | {"initializer_range": 0.1} | overrides
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 4}
    if labels:
        settings["id2label"] = dict(enumerate(labels))
    torch.manual_seed(0)
    auto = hf.AutoModelForSequenceClassification if labels else hf.AutoModelForCausalLM
    net = auto.from_config(hf.AutoConfig.for_model(family, **settings)).eval()
    for name, parameter in net.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return net


def save(folder, family="gpt2", labels=None, tok=None, **overrides):
    tok = tok or tokenizer("bert" if family == "bert" else "bytes")
    model(family, len(tok), labels, **overrides).save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)


def words(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def pairs(count=22):
    """Rows that every script can use."""
    rng = random.Random(0)
    return [
        {
            "prompt": words(rng, 1, 8),
            "chosen": " good " + words(rng, 1, 9),
            "rejected": " bad " + words(rng, 1, 5),
        }
        for _ in range(count)
    ]


def write(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def reward(prompts, completions, **columns):
    return [text.count("a") - 0.1 * len(text) for text in completions]
