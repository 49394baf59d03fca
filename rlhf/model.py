"""A transformers language model, as a function from a `Batch` to flat log-probs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf.batch import Batch, Example, collate
from rlhf.logprobs import Transform, fused_logprobs, plain_logprobs, stats_from_logits
from rlhf.lora import LoRA, is_linear


class Trunk(nn.Module):
    """What a policy and a reward model have in common: hidden states for a batch's rows."""

    def __init__(self, net: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = net.eval()  # the model's own dropout is off in every loss
        self.heads: Any = None
        self.dtype = dtype  # of the arithmetic; weights that train stay in fp32
        self.packed = False  # until `probe.py` has shown that packing is exact

    @property
    def device(self) -> torch.device:
        return self.net.device

    def autocast(self) -> torch.autocast:
        # The cache would hold a second copy of every weight, even under activation checkpointing.
        low = self.dtype in (torch.bfloat16, torch.float16)
        return torch.autocast(self.device.type, self.dtype, enabled=low, cache_enabled=False)

    def collate(self, examples: list[Example], include_prompt: bool = False) -> Batch:
        return collate(examples, self.device, packed=self.packed, include_prompt=include_prompt)

    def inputs(self, batch: Batch) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.packing is None:  # causal attention never looks right, so padding needs no mask
            return inputs
        # Given any mask of four dimensions, transformers does not build its own dense one.
        unused = batch.input_ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
        packing = {"packing": batch.packing, "position_ids": batch.position_ids}
        return inputs | packing | {"attention_mask": unused}

    def hidden(self, batch: Batch) -> Tensor:
        states = self.net.base_model(**self.inputs(batch)).last_hidden_state
        return states.flatten(0, 1).index_select(0, batch.rows)  # [N, H]


class Output(NamedTuple):
    logp: Tensor  # [N]
    entropy: Any  # [N], if it was asked for
    heads: Any  # what the policy's heads, if it has any, make of the same hidden states


class Policy(Trunk):
    """A causal language model. Everything trained runs inside `forward`, as DDP requires."""

    def __init__(self, net: Any, dtype: torch.dtype, fused: bool = True) -> None:
        super().__init__(net, dtype)
        self.logprobs = fused_logprobs if fused else plain_logprobs
        self.transform: Transform | None = None  # None: only the model can make its logits
        head = net.get_output_embeddings()
        self.vocab_size, self.hidden_size = getattr(head, "base", head).weight.shape

    def forward(self, batch: Batch, temperature: float = 1.0, entropy: bool = False) -> Output:
        with self.autocast():
            if self.transform is None:
                logits, hidden = self.own_forward(self.inputs(batch))
                logits, hidden = logits.flatten(0, 1)[batch.rows], hidden.flatten(0, 1)[batch.rows]
                z = Transform(temperature=temperature)(logits)
                stats = stats_from_logits(z, batch.targets, entropy)
            else:
                hidden = self.hidden(batch)
                transform = self.transform._replace(temperature=temperature)
                stats = self.logprobs(*self.projection(hidden), batch.targets, transform, entropy)
            heads = None if self.heads is None else self.heads(hidden, batch.targets)
        return Output(stats.logp, stats.entropy, heads)

    def projection(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, weight and bias of the vocabulary projection."""
        head = self.net.get_output_embeddings()
        if isinstance(head, LoRA):
            return head.as_linear(hidden)
        return hidden, head.weight, head.bias

    def own_forward(self, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        output = self.net(**inputs, output_hidden_states=True)
        return output.logits, output.hidden_states[-1]

    def next_token(self, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """For decoding: the last position's logits [B, V] and hidden state [B, H]."""
        if self.transform is None:
            logits, hidden = self.own_forward(inputs)
            return logits[:, -1].float(), hidden[:, -1]
        hidden = self.net.base_model(**inputs).last_hidden_state[:, -1]
        return self.transform(self.net.get_output_embeddings()(hidden)), hidden


@dataclass
class Reference:
    """The policy, frozen as it is when this is made. Only the weights that train are copied."""

    policy: Policy
    weights: dict[str, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        net = self.policy.net
        # Autocast rounds these whenever it reads them, so their copies need no more precision.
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
    def __call__(self, batch: Batch, temperature: float = 1.0) -> Output:
        return torch.func.functional_call(self.policy, self.weights, (batch, temperature))
