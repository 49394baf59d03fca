"""Examples as text, exactly as the model will see them."""

import itertools
from typing import Any

from rlhf.batch import Sequence
from rlhf.data.store import Store
from rlhf.messages import say


def marked(sequence: Sequence, tokenizer: Any) -> str:
    """The text of a sequence, with its trained spans in ⟦ ⟧."""
    text, end = "", 0
    for trained, run in itertools.groupby(sequence.is_answer):
        # A piece decoded alone could lose its leading space, so decode from the start.
        before = len(tokenizer.decode(sequence.ids[:end]))
        end += len(list(run))
        piece = tokenizer.decode(sequence.ids[:end])[before:]
        piece = piece.replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")
        text += f"⟦{piece}⟧" if trained else piece
    return text


def preview(store: Store, count: int, tokenizer: Any, are_prompts: bool) -> None:
    for index in range(min(count, len(store))):
        example = store[index].example
        is_pair = len(example.sequences) == 2 and not example.sequences[1].continues
        for i, sequence in enumerate(example.sequences):
            notes = [f"row {store.row_numbers[index]}", f"{len(sequence.ids)} tokens"]
            notes += [("chosen", "rejected")[i]] if is_pair else []
            notes += [f"reward {example.rewards[i * is_pair]:g}"] if example.rewards else []
            say(f"--- example {index + 1}: {', '.join(notes)}")
            shown = Sequence.join([], sequence.ids) if are_prompts else sequence
            say(marked(shown, tokenizer))
