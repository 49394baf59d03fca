"""Time and peak memory to prepare Alpaca-sized rows from JSON Lines."""

import json
import shutil
import sys
import time

from transformers import AutoTokenizer

from benchmarks import common


def main() -> None:
    parser = common.options(__doc__, "alpaca")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    source, folder, results = common.read_rows(args.alpaca), args.work / "data_scale", []
    for count in args.rows:
        AutoTokenizer.from_pretrained(common.SMOL, cache_dir=folder)  # not part of the time
        with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
            for i in range(count):  # numbered, so that no two are alike
                row = source[i % len(source)]
                file.write(json.dumps(row | {"instruction": f"{i}. {row['instruction']}"}) + "\n")
        flags = {
            "model_name": common.SMOL,
            "train_file": folder / "rows.jsonl",
            "cache_dir": folder,
        }
        command = [sys.executable, "train_sft.py", "--preview", 1]
        command += common.words(preprocessing_num_workers=args.workers, **flags)
        row_result: list[float | int] = [count]
        for _ in ("first", "cached"):
            began = time.perf_counter()
            peak = common.execute(command)[1]
            row_result += [round(time.perf_counter() - began), peak]
        results.append(row_result)
        shutil.rmtree(folder)
    common.table(["rows", "seconds", "peak GB", "seconds, cached", "peak GB"], results)


if __name__ == "__main__":
    main()
