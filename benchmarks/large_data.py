"""Time and peak memory of the data reader, at a usual size and at ten times it, under a cap on memory.

    python benchmarks/large_data.py

Each file is written to a temporary folder, and read as `wholebatch embed` reads it, by a process of its own. The cap is
Linux's RLIMIT_DATA, which counts everything but mapped files. The larger data set does not fit under it, as the last
line shows by trying to hold it in a list. It needs about 4 GB of disk.
"""

import argparse
import csv
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import harness

COLUMNS = ["query", "positive", "negative"]


def rows(count):
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefghijklmnop", k=generator.randint(2, 9))) for _ in range(5000)]
    text = " ".join(generator.choices(words, k=200_000))
    for _ in range(count):
        starts = (generator.randrange(len(text) - 600) for _ in COLUMNS)
        yield {name: text[at : at + size] for name, at, size in zip(COLUMNS, starts, (60, 570, 570), strict=True)}


def write(path, count):
    source = rows(count)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pq.ParquetWriter(path, pa.schema(dict.fromkeys(COLUMNS, pa.string()))) as writer:
            while chunk := list(islice(source, 10_000)):
                writer.write_table(pa.Table.from_pylist(chunk))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in source)
        else:
            csv.writer(file).writerows([COLUMNS])
            csv.writer(file).writerows(row.values() for row in source)


def read(path, count, in_a_list):
    """The seconds from the file to rows that are checked, fingerprinted and ready to train on."""
    from wholebatch.data.pairs import read_pairs
    from wholebatch.data.tables import read_table

    began = time.perf_counter()
    if in_a_list:
        with path.open() as file:
            found = [json.loads(line) for line in file]
    else:
        table = read_table(str(path))
        found = read_pairs(table)
        assert table.fingerprint
    assert len(found) == count
    return time.perf_counter() - began


def child(options):
    job, path, count = options.child[0], Path(options.child[1]), int(options.child[2])
    if job == "write":
        return write(path, count)
    resource.setrlimit(resource.RLIMIT_DATA, (options.cap * 10**6,) * 2)
    try:
        seconds = read(path, count, in_a_list=job == "list")
    except MemoryError:
        seconds = None
    print(json.dumps([seconds, harness.peak_bytes()]))


def measure(name, job, path, count):
    cache = str(path.with_name("cache"))
    # Every thread's stack and buffers count against the cap, so their number must not depend on the machine.
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    environment = os.environ | threads | {"HF_DATASETS_CACHE": cache, "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    output = subprocess.check_output([sys.executable, *sys.argv, "--child", job, path, str(count)], env=environment)
    seconds, peak = json.loads(output.splitlines()[-1])
    taken = "out of memory" if seconds is None else f"{seconds:.1f}"
    print(f"| {name} | {count:,} | {path.stat().st_size / 1e6:,.0f} MB | {taken} | {peak / 1e6:,.0f} MB |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000, help="the usual size, in rows of 1.2 kB")
    parser.add_argument("--cap", type=int, default=800, metavar="MB", help="memory that a reader may allocate")
    parser.add_argument(
        "--formats", nargs="+", choices=["csv", "parquet", "jsonl"], default=["csv", "parquet", "jsonl"]
    )
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return child(options)
    print(f"Under a cap of {options.cap:,} MB:\n\n| Format | Rows | File | Seconds | Peak resident memory |")
    print("| --- | --- | --- | --- | --- |")
    for suffix in options.formats:
        for count in (options.rows, 10 * options.rows):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"pairs.{suffix}")
                # In a process of its own, because a child's peak starts at its parent's.
                subprocess.check_call([sys.executable, *sys.argv, "--child", "write", path, str(count)])
                measure(suffix, "read", path, count)
                if suffix == "jsonl" and count > options.rows:
                    measure("jsonl, into a Python list", "list", path, count)


if __name__ == "__main__":
    main()
