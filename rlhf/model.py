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


def outputs_at(
    forward: Callable[..., tuple[Tensor, ...]], inputs: dict[str, Any], at: Tensor | None
) -> list[Tensor]:
    """The outputs [B, L, ·] of `forward` at indices `at` into B·L, or at each row's end."""
    return [
        x[:, -1] if at is None else x.flatten(0, 1).index_select(0, at) for x in forward(inputs)
    ]


class Backbone(nn.Module):
    """The base of a policy, a critic and a reward model: it computes a batch's hidden states."""

    def __init__(self, net: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = net.eval()  # the model's own dropout is off in every loss
        self.heads: Any = None
        self.loaded: Any = None  # a loader's record of where the model came from, for saving it
        self.dtype = dtype  # the compute dtype; trained weights stay in fp32
        # These are the plain forms. `load_policy` replaces them after testing the model.
        self.packed = False  # whether sequences are packed into one row, or padded
        self.window = math.inf  # longer sequences are padded, as for chunked attention
        self.token_budget = 4096  # of a micro-batch, by default
        self.packing: Callable[..., Any] = Packing
        self.split: Callable[..., list[list[Example]]] | None = None  # replaces `ddp.split`
        self.outputs_at: Callable[..., list[Tensor]] = outputs_at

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
        """Whether packed examples may share a prefix. With dropout, each needs its own noise."""
        return not any(isinstance(layer, LoRA) and layer.dropout for layer in self.net.modules())

    def collate(self, examples: list[Example], include_prompt: bool = False) -> Batch:
        layout = {"packed": self.can_pack(examples), "share": self.can_share}
        return collate(examples, self.device, include_prompt=include_prompt, **layout)

    def unpack_if_needed(self, batch: Batch) -> Batch:
        """Pad a batch that another model has packed. The scored tokens keep their order."""
        if batch.packing is None or self.can_pack(batch.examples):
            return batch
        return Backbone.collate(self, batch.examples, batch.include_prompt)

    def inputs(self, batch: Batch) -> dict[str, Any]:
        if batch.packing is None:  # with causal attention, right padding needs no mask
            return {"input_ids": batch.input_ids, "use_cache": False}
        # A packing caches large masks, so make a new one that is freed after this forward pass.
        packing = self.packing(batch.packing.spans, self.device)
        return packed_inputs(batch.input_ids, batch.position_ids, packing)

    def hidden(self, batch: Batch) -> Tensor:
        """[N, H]: the last hidden states that predict the scored tokens."""
        batch = self.unpack_if_needed(batch)
        with self.autocast():
            return self.outputs_at(self.last_states, self.inputs(batch), batch.rows)[0]

    def last_states(self, inputs: dict[str, Any]) -> tuple[Tensor]:
        return (backbone_of(self.net)(**inputs).last_hidden_state,)


class Critic(Backbone):
    """A separate value network: a reward model whose head is read before every scored token."""

    def __init__(self, net: Any, dtype: torch.dtype) -> None:
        super().__init__(net, dtype)
        self.offset = nn.Buffer(torch.zeros((), device=net.device))  # the head has no bias

    def forward(self, batch: Batch) -> Tensor:
        return self.net.score(self.hidden(batch).float()).squeeze(-1) - self.offset  # [N]

    @torch.no_grad()
    def standardize(self, values: Tensor) -> None:
        """Rescale the head, so that these outputs of it get mean 0 and standard deviation 1."""
        std = values.std(correction=0).item()
        if std <= 1e-4 * values.abs().max():  # they are equal, but for rounding
            std = 1.0
        for parameter in self.net.score.parameters():
            parameter /= std
        self.offset.fill_(values.mean().item() / std)


class Output(NamedTuple):
    logp: Tensor  # [N]
    entropy: Tensor | None  # [N], if it was asked for
    heads: Any  # the output of the policy's heads: for PPO, the values [N]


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
        # `load_policy` sets the rest. They change the speed, and not the results.
        self.transform: Transform | None = None  # from the head's output to the model's logits
        self.fast_decode: Callable[..., None] | None = None  # replaces `generate.decode`
        self.decoders: dict[type, bool] = {}  # which KV caches are exact for this model

    def forward(
        self, batch: Batch, temperature: float = 1.0, entropy: bool = False, *, logits: bool = False
    ) -> Output | FullOutput:
        """The log-prob of each scored token. With `logits`, also the full [N, V] logits."""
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
        if self.transform is None:  # the head is unusual, so call the model's own forward
            batch = self.unpack_if_needed(batch)
            z, hidden = self.outputs_at(self.own_forward, self.inputs(batch), batch.rows)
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

        `at` [B] selects other positions, as indices into the flattened batch.
        """
        if self.transform is None:
            logits, hidden = self.outputs_at(self.own_forward, inputs, at)
            return logits.float(), hidden
        [hidden] = self.outputs_at(self.last_states, inputs, at)
        return self.transform(self.net.get_output_embeddings()(hidden)), hidden


@dataclass
class Reference:
    """π_ref: a frozen snapshot of the policy. Only the trainable weights are copied.

    A call runs the policy's own module with those copies swapped in. Its heads are not frozen.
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
        """Move a fraction `alpha` of the way to the policy: a moving average, or at 1 a reset."""
        for name, old in self.weights.items():
            new = self.policy.get_parameter(name)
            # From now on keep full precision, or small moves would be rounded away.
            self.weights[name] = old.to(new.dtype).lerp_(new, alpha)

    def state_dict(self) -> dict[str, Tensor]:
        return self.weights

    def load_state_dict(self, weights: dict[str, Tensor]) -> None:
        self.weights = {name: weights[name].to(old.device) for name, old in self.weights.items()}
