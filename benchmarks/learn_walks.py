"""ILQL on random walks: from aimless walks on a graph, learn to take the shortest way to `a`.

The task is that of the Decision Transformer paper, with the settings of trlx's example.
"""

import json
import random
import statistics
import string
from pathlib import Path
from typing import Any

from benchmarks import common, random_models

NODES, LONGEST = string.ascii_lowercase[:21], 10
BETAS, TRLX = (0, 1, 4, 100), (0.30, 0.53, 0.89, 0.98)
Graph = dict[str, str]


def shortest(graph: Graph) -> dict[str, int]:
    """The nodes on the shortest walk to `a`, from each node that has one."""
    lengths = {"a": 1}
    for length in range(2, LONGEST):
        lengths |= {n: length for n in graph if n not in lengths and lengths.keys() & set(graph[n])}
    return lengths


def optimality(
    prompts: list[str], completions: list[str], graph: list[Graph], **_: list
) -> list[float]:
    """1 for a shortest walk; 0 for one that takes a missing edge or never arrives."""
    edges, best, scores = graph[0], shortest(graph[0]), []
    for start, rest in zip(prompts, completions, strict=True):
        walk = (start + rest)[: (start + rest).find("a") + 1]
        valid = walk and all(b in edges[a] for a, b in zip(walk, walk[1:], strict=False))
        scores.append((LONGEST - len(walk)) / (LONGEST - best[start]) if valid else 0.0)
    return scores


def make_task(rng: random.Random) -> tuple[Graph, list[dict[str, Any]]]:
    graph: Graph = {}
    while len(shortest(graph)) < len(NODES):
        graph = {n: "".join(m for m in NODES if m != n and rng.random() < 0.1) for n in NODES} | {
            "a": "a"
        }
    rows = []
    for _ in range(1000):
        walk = rng.choice(NODES[1:])
        while len(walk) < LONGEST and walk[-1] != "a":
            walk += rng.choice(graph[walk[-1]])
        [reward] = optimality([walk[0]], [walk[1:]], [graph])
        rows.append({"prompt": walk[0], "completion": walk[1:], "reward": reward})
    return graph, rows


def learn(
    graph: Graph, rows: list[dict[str, Any]], work: Path, seed: int, lam: float
) -> list[float]:
    model = random_models.save_model(work / "model", "gpt2", NODES, seed, n_layer=6, n_embd=144)
    starts = [{"prompt": node, "graph": graph} for node in NODES[1:]] * 10
    flags = common.TRLX_ILQL | {
        "model_name": model,
        "train_file": common.write_rows(work / "walks.jsonl", rows),
    }
    flags |= {"max_steps": 200, "batch_size": 100, "learning_rate": 2e-4, "tau": 0.8, "alpha": 0.1}
    flags |= {"steps_for_target_q_sync": 5, "seed": seed, "validation_split_percentage": 0}
    flags |= {"eval_prompts_file": common.write_rows(work / "starts.jsonl", starts)}
    flags |= {"top_k": 10, "max_new_tokens": LONGEST - 1, "decode_beta": list(BETAS)}
    flags |= {"reward_fn": f"{__file__}:optimality", "sampling_batch_size": 200}
    common.train("train_ilql", work / "run", **flags | {"lam": lam})
    return [common.read_log(work / "run")[-1][f"eval/reward@beta={beta}"] for beta in BETAS]


def main() -> None:
    parser = common.options(__doc__)
    parser.add_argument(
        "--given", nargs=2, metavar=("GRAPH.json", "WALKS.jsonl"), help="one more task"
    )
    args = parser.parse_args()
    work, figure, axis = args.work / "learn_walks", *common.figure(1)
    tasks = {
        f"our graph, seed {seed}": (*make_task(random.Random(seed)), seed) for seed in range(3)
    }
    if args.given:
        graph = json.loads(Path(args.given[0]).read_text(encoding="utf-8"))
        tasks["ours, on trlx's graph"] = (graph, common.read_rows(args.given[1]), 0)
    rows: list[list[Any]] = [["trlx, on its graph", 0.35, *TRLX]]
    axis.plot(TRLX, "s--", color="grey", label=rows[0][0])
    for label, (graph, walks, seed) in tasks.items():
        scores, far_sighted = (learn(graph, walks, work, seed, lam) for lam in (0, 0.98))
        data = statistics.fmean(walk["reward"] for walk in walks)
        rows += [[label, data, *scores], ["the same, at λ 0.98", data, *far_sighted]]
        axis.plot(
            scores, "o-", label=label, **({"alpha": 0.6} if "seed" in label else {"color": "black"})
        )
    axis.set(
        xticks=range(len(BETAS)),
        xticklabels=BETAS,
        xlabel="--decode_beta",
        ylabel="optimality",
        ylim=(0, 1.03),
    )
    axis.legend(fontsize=9)
    figure.savefig(common.ROOT / "docs/images/ilql_walks.png")
    common.table(["", "the data", *(f"β {beta}" for beta in BETAS)], rows)


if __name__ == "__main__":
    main()
