"""A transformers language model, as a function from a `Batch` to flat log-probs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.attention import Packing, packed_inputs
from rlhf.batch import Batch, Example, collate
from rlhf.logprobs import Transform, fused_logprobs, head_logits, plain_logprobs, stats_from_logits
from rlhf.lora import LoRA, is_linear


def backbone_of(net: Any) -> Any:
    """The model without its head: `base_model` or, if that is `net` itself, its child model."""
    children = [child for child in net.children() if hasattr(child, "base_model")]
    return children[0] if net.base_model is net and len(children) == 1 else net.base_model


class Backbone(nn.Module):
    """What a policy, a critic and a reward model have in common: hidden states for a batch."""

    def __init__(self, net: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = net.eval()  # the model's own dropout is off in every loss
        self.heads: Any = None
        self.dtype = dtype  # of the arithmetic; weights that train stay in fp32
        # `load_policy` sets these four, once it has tried the model out.
        self.packed = False  # whether sequences lie end to end in one row, or are padded
        self.window = math.inf  # sequences longer than this are padded, for a sliding window
        self.batch_limit = math.inf  # sequences longer than this run one at a time
        self.packing: Callable[..., Any] = Packing  # or a faster class with the same `attend`

    @property
    def device(self) -> torch.device:
        return self.net.device

    def autocast(self) -> torch.autocast:
        # Autocast's cache is off, as it would hold a rounded copy of every weight.
        low = self.dtype in (torch.bfloat16, torch.float16)
        return torch.autocast(self.device.type, self.dtype, enabled=low, cache_enabled=False)

    def can_pack(self, examples: list[Example]) -> bool:
        lengths = (len(s.ids) for example in examples for s in example.sequences)
        return self.packed and max(lengths, default=0) <= self.window

    @cached_property
    def can_share(self) -> bool:
        """Whether examples may share a prefix. Under dropout, each needs noise of its own."""
        return not any(isinstance(layer, LoRA) and layer.dropout for layer in self.net.modules())

    def collate(self, examples: list[Example], include_prompt: bool = False) -> Batch:
        layout = {"packed": self.can_pack(examples), "share": self.can_share}
        return collate(examples, self.device, include_prompt=include_prompt, **layout)

    def unpack_if_needed(self, batch: Batch) -> Batch:
        """Another model may have packed the batch. Padded, its scored tokens keep their order."""
        if batch.packing is None or self.can_pack(batch.examples):
            return batch
        return Backbone.collate(self, batch.examples, batch.include_prompt)

    def inputs(self, batch: Batch) -> dict[str, Any]:
        if batch.packing is None:  # causal attention never looks right, so padding needs no mask
            return {"input_ids": batch.input_ids, "use_cache": False}
        # A packing caches large masks. With a new one, they last only as long as this forward pass.
        packing = self.packing(batch.packing.spans, self.device)
        return packed_inputs(batch.input_ids, batch.position_ids, packing)

    def hidden(self, batch: Batch) -> Tensor:
        """[N, H]: the last hidden states that predict the scored tokens."""
        batch = self.unpack_if_needed(batch)
        with self.autocast():
            return self.read_at(self.last_states, self.inputs(batch), batch.rows)[0]

    def last_states(self, inputs: dict[str, Any]) -> tuple[Tensor]:
        return (backbone_of(self.net)(**inputs).last_hidden_state,)

    def read_at(
        self, forward: Callable[..., tuple[Tensor, ...]], inputs: dict[str, Any], at: Tensor | None
    ) -> list[Tensor]:
        """The outputs [B, L, ·] of `forward` at positions `at` of the B·L, or at each row's end."""
        ids = inputs["input_ids"]
        if at is None:
            return [x[:, -1] for x in forward(inputs)]
        if "packing" in inputs or ids.shape[1] <= self.batch_limit or not len(at):
            return [x.flatten(0, 1).index_select(0, at) for x in forward(inputs)]
        # Some models, such as those with LongRoPE, compute differently in a wide batch. There a
        # long sequence would change the results of its neighbours, so each runs alone.
        parts, width = [], ids.shape[1]
        for i in (at // width).unique().tolist():
            own = at[at // width == i] % width
            outputs = forward(inputs | {"input_ids": ids[i : i + 1, : own.max() + 1]})
            parts.append([x[0, own] for x in outputs])
        return [torch.cat(part) for part in zip(*parts, strict=True)]


class Critic(Backbone):
    """A value network of its own: a reward model's head, read before every scored token."""

    def forward(self, batch: Batch) -> Tensor:
        return self.net.score(self.hidden(batch).float()).squeeze(-1)  # [N]


class Output(NamedTuple):
    logp: Tensor  # [N]
    entropy: Tensor | None  # [N], if it was asked for
    heads: Any  # what the policy's heads make of the same hidden states: for PPO, the values [N]


class FullOutput(NamedTuple):
    logp: Tensor
    entropy: Tensor | None
    heads: Any
    hidden: Tensor  # [N, H]
    logits: Tensor  # [N, V] in fp32, divided by the temperature


class Policy(Backbone):
    """A causal language model. Everything trained runs inside `forward`, as DDP requires."""

    def __init__(self, net: Any, dtype: torch.dtype, fused: bool = True) -> None:
        super().__init__(net, dtype)
        self.logprobs = fused_logprobs if fused else plain_logprobs
        self.vocab_size, self.hidden_size = net.get_output_embeddings().weight.shape
        # `load_policy` sets the rest. Without them the results are the same, but come more slowly.
        self.transform: Transform | None = None  # from the head's output to the model's logits
        self.fast_decode: Callable[..., None] | None = None  # replaces `generate.decode`
        self.decoders: dict[type, bool] = {}  # which KV caches it has found exact for this model

    def forward(
        self, batch: Batch, temperature: float = 1.0, entropy: bool = False, *, logits: bool = False
    ) -> Output | FullOutput:
        """The log-prob of each scored token. `logits` adds the whole [N, V], in a `FullOutput`."""
        with self.autocast():
            # If no loader has verified the fused head for this model, use the model's own logits.
            if logits or self.transform is None:
                z, hidden = self.logits_and_hidden(batch, temperature)
                stats = stats_from_logits(z, batch.targets, entropy)
            else:  # the fused operation never holds all [N, V] logits at once
                hidden = self.hidden(batch)
                transform = self.transform._replace(temperature=temperature)
                stats = self.logprobs(*self.projection(hidden), batch.targets, transform, entropy)
            heads = None if self.heads is None else self.heads(hidden, batch.targets)
        output = Output(stats.logp, stats.entropy, heads)
        return FullOutput(*output, hidden, z) if logits else output

    def logits_and_hidden(self, batch: Batch, temperature: float) -> tuple[Tensor, Tensor]:
        """[N, V] and [N, H]."""
        if self.transform is None:  # only the model itself knows how to make its logits
            batch = self.unpack_if_needed(batch)
            z, hidden = self.read_at(self.own_forward, self.inputs(batch), batch.rows)
            return Transform(temperature=temperature)(z), hidden
        hidden, transform = self.hidden(batch), self.transform._replace(temperature=temperature)
        return transform(head_logits(*self.projection(hidden))), hidden

    def projection(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, weight and bias of the vocabulary projection."""
        head = self.net.get_output_embeddings()
        if isinstance(head, LoRA):
            return head.as_linear(hidden)
        return hidden, head.weight, head.bias

    def own_forward(self, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        output = self.net(**inputs, output_hidden_states=True)
        return output.logits, output.hidden_states[-1]

    def next_token(self, inputs: dict[str, Any], at: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """For decoding: logits [B, V] and hidden states [B, H] at each sequence's last position.

        `at` [B] names other positions, counted through all the sequences.
        """
        if self.transform is None:
            logits, hidden = self.read_at(self.own_forward, inputs, at)
            return logits.float(), hidden
        [hidden] = self.read_at(self.last_states, inputs, at)
        return self.transform(self.net.get_output_embeddings()(hidden)), hidden


@dataclass
class Reference:
    """The policy, frozen as it is when this is made. Only the weights that train are copied.

    A call runs the policy's own module with those copies in place. Its heads are not frozen.
    """

    policy: Policy
    weights: dict[str, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        net = self.policy.net
        # Autocast rounds a linear layer's weights whenever it reads them, so store them rounded.
        rounded = {p for layer in net.modules() if is_linear(layer) for p in layer.parameters()}
        rounded -= {
            *net.get_input_embeddings().parameters(),
            *net.get_output_embeddings().parameters(),
        }
        self.weights = {
            name: p.detach().to(self.policy.dtype if p in rounded else p.dtype, copy=True)
            for name, p in net.named_parameters(prefix="net")
            if p.requires_grad
        }

    @torch.no_grad()
    def __call__(self, batch: Batch, temperature: float = 1.0, **options: bool) -> Any:
        return torch.func.functional_call(self.policy, self.weights, (batch, temperature), options)

    @torch.no_grad()
    def update(self, alpha: float) -> None:
        """Move a share `alpha` of the way to the policy: a moving average, or at 1 a reset."""
        for name, old in self.weights.items():
            new = self.policy.get_parameter(name)
            # From now on keep full precision, or small moves would be rounded away.
            self.weights[name] = old.to(new.dtype).lerp_(new, alpha)

    def state_dict(self) -> dict[str, Tensor]:
        return self.weights

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        self.weights = {name: weights[name].to(old.device) for name, old in self.weights.items()}
