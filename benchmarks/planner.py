"""Simulate dividing a global batch among many processes, with the token lengths of a real data set.

    python benchmarks/planner.py medquad/train.jsonl --max-length 256

A row is the tokens of a line's `question` and `answer`. Rows are drawn with replacement, 32 for each process.
"""

import argparse
import json
import random
import time
from pathlib import Path

from transformers import AutoTokenizer

from wholebatch.batching.plan import Limits, cost, divide, plan, runs
from wholebatch.batching.tree import PrefixTree, as_bytes

LIMITS = Limits(tokens=1024, padding=64)


def slowest(shares, lengths, packed):
    """The tokens that the busiest process runs, padding included, over the mean."""
    loads = []
    for share in shares:
        own = [lengths[row] for row in share]
        loads.append(sum(cost([own[row] for row in rows], packed) for rows in plan(own, LIMITS, packed)))
    return max(loads) * len(loads) / sum(loads) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--max-length", type=int, default=2048)
    options = parser.parse_args()
    rows = map(json.loads, options.data.read_bytes().splitlines())
    texts = [f"{row['question']}\n{row['answer']}" for row in rows]
    tokens = AutoTokenizer.from_pretrained(options.model)(texts, truncation=True, max_length=options.max_length)
    pool, generator = [len(ids) for ids in tokens["input_ids"]], random.Random(0)

    print("The busiest process over the mean, in the worst of 5 batches:\n")
    print("| Processes | By count, packed | By cost, packed | By cost, padded |\n| --- | --- | --- | --- |")
    for ranks in (8, 64, 256, 1024):
        batches = [generator.choices(pool, k=32 * ranks) for _ in range(5)]
        cells = [max(slowest(runs(len(batch), ranks), batch, True) for batch in batches)]
        cells += [max(slowest(divide(batch, ranks), batch, packed) for batch in batches) for packed in (True, False)]
        print(f"| {ranks:,} | " + " | ".join(f"{cell:.2%}" for cell in cells) + " |")

    lengths = generator.choices(pool, k=65_536)
    for ranks in (1, 1024):
        began = time.process_time()
        slowest(divide(lengths, ranks), lengths, True)
        print(f"\n65,536 rows divided and planned for {ranks:,} processes: {time.process_time() - began:.2f} s")

    system, texts = generator.choices(range(1000), k=256), generator.choices(tokens["input_ids"], k=65_536)
    rows = [as_bytes([*system, row // 8, *ids]) for row, ids in enumerate(texts)]
    began = time.process_time()
    tree = PrefixTree(rows)
    cuts, planned = tree.cut(Limits(tokens=16_384)), time.process_time()
    tree.divide(1024)
    print(f"\nAs a tree, in groups of 8 behind a system prompt: {planned - began:.2f} s")
    print(f"Of {tree.given:,} tokens {tree.size:,} are distinct, and {sum(cut.tokens for cut in cuts):,} run.")
    print(f"Dividing that tree among 1,024 processes: {time.process_time() - planned:.2f} s")


if __name__ == "__main__":
    main()
