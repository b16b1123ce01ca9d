"""What the benchmarks that run inside a transformers trainer share."""

import json
import queue
import tempfile
from concurrent.futures import ThreadPoolExecutor

import harness


def main(description, contenders, extend=lambda parser: None):
    parser = harness.parser(description, contenders, steps=3)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--max-length", type=int, default=256)
    extend(parser)
    harness.run(parser.parse_args(), contenders)


def pairs(options):
    """Rows that repeat a text are left out, since losses differ in how they treat repeats."""
    rows, seen = [], set()
    for line in options.data.read_bytes().splitlines():
        row = json.loads(line)
        if seen.isdisjoint(texts := (row["question"], row["answer"])):
            seen.update(texts)
            rows.append({"query": texts[0], "positive": texts[1]})
    return rows[: options.batch_size * options.steps]


def losses(options, kind, make_trainer, **settings):
    """Yields the loss of each step of `make_trainer(kind(...))`. The first step has no dropout."""
    import torch
    import transformers

    logged = queue.SimpleQueue()

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            for layer, rate in rates.items():
                layer.p = rate if state.global_step else 0.0

        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" in logs:
                logged.put(logs["loss"])

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        arguments = kind(
            folder,
            per_device_train_batch_size=options.batch_size,
            num_train_epochs=1,
            learning_rate=2e-5,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
            **settings,
        )
        trainer = make_trainer(arguments)
        rates = {layer: layer.p for layer in trainer.model.modules() if isinstance(layer, torch.nn.Dropout)}
        trainer.add_callback(Watch())
        # The harness takes the time at each yield, and `train` returns only at the end.
        training = pool.submit(trainer.train)
        training.add_done_callback(lambda _: logged.put(None))
        yield from iter(logged.get, None)
        training.result()
