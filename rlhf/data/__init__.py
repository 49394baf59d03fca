"""From a user's files to batches of tokens. `loader.py` runs these stages, one in each file:

    sources, formats     find the files, and read their rows
    columns, layouts     turn a row into a `Record` of turns (with turns, nested and comparisons)
    templates, tokens    turn that into `Example`s (with rewrites, cuts and reward_inputs)
    store                cache them on disk
    split                hold some out
    dataset              serve a step's batch

Before those, `settings` resolves the flags, and `setup` chooses the template.
"""

from rlhf.data.dataset import Data, Kind
from rlhf.data.old_rules import loader_for
from rlhf.data.settings import fill_in, resolve
from rlhf.data.tokens import Prompt
from rlhf.flags import TrainingFlags
from rlhf.messages import UserError

__all__ = ["Data", "Prompt", "load_data", "resolve"]


def load_data(args: TrainingFlags, kind: Kind) -> Data:
    """Prepare the data as one kind of script needs it.

    answers: one sequence a row; pairs: chosen and rejected; rewarded: either, with rewards;
    prompts: to generate from; reward_pairs: pairs as a reward model reads them.
    It fills in flags that are not from `resolve`. With `--preview`, it prints examples and exits.
    """
    if kind == "prompts" and args.is_frozen and not args.trains_on_samples:
        raise UserError(
            "the lengths were resolved for a script that does not train on its own samples. "
            "To load prompts, put `trains_on_samples = True` in the script's Args."
        )
    fill_in(args, trains_on_samples=kind == "prompts")
    return loader_for(args, kind).load()
