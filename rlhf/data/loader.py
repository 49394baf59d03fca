"""The steps from a run's settings to its `Data`. `Loader.load` lists them in order."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from rlhf.compat.old_runs import DATA_VERSION
from rlhf.data import sources, split
from rlhf.data.columns import Columns
from rlhf.data.comparisons import as_comparisons, groups_of
from rlhf.data.dataset import Data, Kind, reads_columns
from rlhf.data.reward_inputs import RewardEncoder, default_form
from rlhf.data.settings import prompt_room
from rlhf.data.setup import native_form, policy_encoder
from rlhf.data.sources import Rows
from rlhf.data.store import CONVERT, Job, Report, Store, preview
from rlhf.data.tokens import Encoder
from rlhf.flags.groups import GenerativeFlags, TrainingFlags
from rlhf.messages import UserError, notice, say

PREVIEW_ROWS = 500  # read, besides those that are shown


class Loader:
    version = DATA_VERSION

    def __init__(self, args: TrainingFlags, kind: Kind) -> None:
        self.args, self.kind, self.source = args, kind, args.source
        self.tokenizer = self.source.own_tokenizer.tokenizer
        self.columns = Columns.of(args.rename_columns, args.reward_column)
        if kind != "reward_pairs" and self.tokenizer.eos_token_id is None:
            raise UserError("the tokenizer has no end token. Give a causal language model's.")

    def load(self) -> Data:
        args, kind = self.args, self.kind
        # 1. Find the rows: for training, for evaluation, and of the prompts to sample from.
        rows, held_rows, prompt_rows = self.find_rows()
        evaluated = [x for x in (held_rows, prompt_rows) if x]
        self.columns.check_found(row for x in (rows, *evaluated) for _, row in x.read())
        files = [path for x in (rows, *evaluated) for path in x.paths]
        native = native_form(rows, self.columns)
        if kind in ("pairs", "reward_pairs"):
            rows, held_rows = self.compared(rows), held_rows and self.compared(held_rows)

        # 2. Choose how a row becomes tokens.
        encoder = self.encoder(native)
        reader = self.reward_encoder(encoder, native) if kind == "reward_pairs" else None

        # 3. Tokenize, or find the tokens in the cache.
        store = eval_store = self.tokenize(rows, encoder, reader, shown=args.preview)
        self.advise(encoder, store.report)

        # 4. Keep the rows for evaluation out of training.
        if held_rows:
            eval_store = self.tokenize(held_rows, encoder, reader, label="held-out ")
            train, held = np.arange(len(store)), np.arange(len(eval_store))
        else:
            train, held = self.hold_out(store)
        for other in evaluated if args.max_steps != 0 else []:
            train = self.leave_out(store, train, other)
        train, held = train[: args.max_train_samples], held[: args.max_eval_samples]
        n_train = 0 if args.max_steps == 0 else len(train)
        say(f"examples: {n_train} to train on, {len(held)} held out")
        if args.preview:
            raise SystemExit(0)

        # 5. Record how the model is prompted, which is how to prompt the result.
        usage = self.usage(encoder, reader, store.report)
        parts = (store, train, eval_store, held, files, self.source.own_tokenizer)
        data = Data(args, kind, encoder, usage, *parts, self.version, self.groups_of)
        if kind == "rewarded" and len(data.train_rewards().unique()) == 1:
            raise UserError("every row has the same reward. Check --reward_column.")
        if isinstance(args, GenerativeFlags):  # now, while a mistake in them costs nothing
            room = prompt_room(args, self.source.positions)
            data.eval_prompts = data.find_eval_prompts(args, prompt_rows, room)
        return data

    def files(self, spec: Any, held_out: bool = False) -> Rows:
        return sources.from_files(spec, self.columns.is_known, held_out, self.args.encoding)

    def find_rows(self) -> tuple[Rows, Rows | None, Rows | None]:
        args, (rows, held) = self.args, self.find_training_rows()
        if not (isinstance(args, GenerativeFlags) and args.eval_prompts_file):
            return rows, held, None
        prompts = self.files(args.eval_prompts_file)
        return self.without(rows, prompts) or rows, held, prompts

    def find_training_rows(self) -> tuple[Rows, Rows | None]:
        args, held = self.args, None
        if not (name := args.train_file or args.dataset_name):  # a run of no steps
            rows = self.files(args.validation_file, held_out=True)
            return rows, rows
        if not isinstance(name, str):
            rows, held = sources.from_python(name)
        elif sources.is_saved_dataset(Path(name)) or not (args.train_file or Path(name).is_file()):
            where = (name, args.dataset_config_name, args.cache_dir)
            rows, held = sources.from_dataset(*where, self.columns.is_known, args.encoding)
        else:
            rows = self.files(name)
        if not args.validation_file:
            return rows, None if args.validation_split_percentage == 0 else held
        held = self.files(args.validation_file, held_out=True)
        if rest := self.without(rows, held):
            return rest, held
        notice("--validation_file names all the training files, so a part of them is held out")
        return rows, None

    def without(self, rows: Rows, held: Rows) -> Rows | None:
        return split.without(rows, held, self.args, self.columns.is_known)

    def compared(self, rows: Rows) -> Rows:
        return as_comparisons(rows, self.columns, self.refuse_if_mostly_skipped)

    def encoder(self, native: str | None) -> Encoder:
        args, length = self.args, self.args.max_length or 0
        room = prompt_room(args, length) if self.kind == "prompts" else length // 2
        encoder = policy_encoder(args, self.tokenizer, native, args.max_prompt_length or room)
        encoder.reward_column = self.columns.reward
        return encoder

    def reward_encoder(self, encoder: Encoder, native: str | None) -> RewardEncoder:
        is_chat = bool(native or encoder.wrap_strings)
        default = default_form(self.tokenizer, self.source.usage(), is_chat)
        return RewardEncoder(encoder, self.args.reward_input or default)

    def tokenize(
        self,
        rows: Rows,
        encoder: Encoder,
        reader: RewardEncoder | None,
        shown: int = 0,
        label: str = "",
    ) -> Store:
        """Also prints `shown` examples, and the account of the rows."""
        args, kind, named = self.args, self.kind, sources.named_by_functions(self.args)
        encode = reader.pairs if reader else getattr(encoder, kind)
        job = Job(self.columns, encode, kind, reads_columns(args), named)
        read = sources.first_of(rows, args.preview + PREVIEW_ROWS) if args.preview else rows
        settings = str([self.cache_key(encoder, job), reader and reader.form])
        folder = cache_folder(args.cache_dir)
        store = Store(read, job, settings, folder, args.preprocessing_num_workers)
        preview(store, shown, self.tokenizer, kind == "prompts" or args.nll_on_prompt)
        if read is not rows:
            say(f"a preview counts only {read.name}")
        say(f"{label}{store.report}")
        self.refuse_if_mostly_skipped(rows, store.report)
        return store

    def cache_key(self, encoder: Encoder, job: Job) -> list[Any]:
        """All that decides a store's tokens, apart from the rows and our code."""
        tokenizer, chat = self.tokenizer, encoder.chat
        backend = getattr(tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
        templates = (encoder.typed.source, chat.source, chat.tool_source, chat.kwargs)
        date = self.args.template_date if "strftime_now" in str(templates) else None
        lengths = (encoder.max_length, encoder.max_prompt_length)
        rules = (self.version, lengths, encoder.wrap_strings, encoder.stop_tokens)
        reading = (job.kind, job.columns, job.keeps_columns, sorted(job.named))
        return [reading, rules, templates, date, tokenizer.special_tokens_map, vocabulary]

    def refuse_if_mostly_skipped(self, rows: Rows, report: Report) -> None:
        limit = self.args.max_skipped_percentage
        if 100 * report.faulty > limit * report.read and not self.args.preview:
            why, (count, place) = max(report.skipped.items(), key=lambda entry: entry[1][0])
            raise UserError(
                f"{report.faulty} of the {report.read} rows of {rows.name} cannot be used. For "
                f"{count}, first {place}: {why}. To go on without them, give "
                f"--max_skipped_percentage 100. {CONVERT}"
            )

    def advise(self, encoder: Encoder, report: Report) -> None:
        """Say plainly what is true of most rows and probably not meant."""
        most, is_prompts = report.used / 2, self.kind == "prompts"
        if report.cut > most:
            flag = "max_prompt_length" if is_prompts else "max_length"
            limit = encoder.max_prompt_length if is_prompts else encoder.max_length
            notice(
                f"most rows are cut: {report.cut} of {report.used} lose text to --{flag} "
                f"{limit}. Raise it, or see what is left with --preview."
            )
        if not (encoder.wrap_strings or is_prompts) and report.glued > most:
            notice("prompts and answers are joined as typed, with no space. See --template_name.")

    def hold_out(self, store: Store) -> split.Split:
        return split.hold_out(store, self.args)

    def leave_out(self, store: Store, train: np.ndarray, held: Rows) -> np.ndarray:
        return split.leave_out(store, train, held, self.columns)

    def groups_of(self, store: Store, indices: np.ndarray) -> dict[int, list[int]]:
        return groups_of(store, indices)

    def usage(
        self, encoder: Encoder, reader: RewardEncoder | None, report: Report
    ) -> dict[str, Any]:
        """What the result stores in rlhf.json. The tokenizer also takes the chat template."""
        args, tokenizer, kwargs = self.args, self.tokenizer, encoder.chat.kwargs
        usage: dict[str, Any] = {"chat_template_kwargs": kwargs} if kwargs else {}
        usage |= reader.usage(args, has_strings=bool(report.strings)) if reader else {}
        has_prompts = report.strings or self.kind == "prompts"  # and not only plain text
        wraps = encoder.wrap_strings and bool(has_prompts or args.template_name != "auto")
        has_chats = report.chat > 0 and args.template_name != "none"
        usage["chat"] = has_chats or wraps or usage.get("reward_input") == "chat"
        teaches_to_end = self.kind in ("answers", "pairs") and report.strings > 0
        knows_to_end = self.source.usage().get("answers_end", False)
        usage["answers_end"] = usage["chat"] or teaches_to_end or knows_to_end
        # The tokenizer's own may be several templates, one for tools, so it is left as it is.
        uses_its_own = tokenizer.chat_template and args.template_name in ("auto", "model")
        if usage["chat"] and not uses_its_own:
            tokenizer.chat_template = encoder.chat.source
        return usage


def cache_folder(cache_dir: str | None) -> Path:
    home = os.environ.get("HF_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"
    )
    return Path(cache_dir or home).expanduser() / "plain-rlhf"
