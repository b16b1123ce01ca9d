"""Every causal architecture through `sft` and every text encoder through `embed`: in full, with LoRA and in 4 bits.

    python -m benchmarks.architectures --jobs 2 --json sweep.json
    python -m benchmarks.architectures --only llama embed:bert

A case is one step of the command itself on a tiny random model. It is right if the command loads the stored model, the
step's raw gradient is that of plain passes over one row each, and the code in every saved card gives the trained loss.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import tempfile
import textwrap
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import datasets
import huggingface_hub
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks import tiny_models
from wholebatch.errors import InputError, RunError
from wholebatch.recipes.flags import EmbedSettings, SftSettings
from wholebatch.training.learner import Learner
from wholebatch.training.loop import train

MODES = {"full": {}, "lora": {"lora_rank": 4}, "4-bit": {"lora_rank": 4, "bits": 4}}
ARCHITECTURES = [f"sft:{kind}" for kind in tiny_models.CAUSAL] + [f"embed:{kind}" for kind in tiny_models.ENCODERS]
TABLE = Path(__file__).parents[1] / "docs/figures/architectures.md"
_GRADIENT_TOLERANCE, _LOSS_TOLERANCE = 1e-3, 1e-4
_PASS_TOKENS = 24  # Three rows are longer.
_MOST_BYTES = 4 << 30  # Beyond what the imports have taken.
_FLAGS = {"steps": 1, "optimizer": "sgd", "lr": 0.05, "dropout": 0.0, "precision": "fp32", "save_every": 0}
_IMPORTS = (
    "wholebatch.recipes.sft",
    "wholebatch.recipes.embed",
    "wholebatch.models.embedding_model",
    "peft.tuners.lora.bnb",
    "deepspeed",
)


def texts():
    """Pairs of uneven lengths, of which some begin alike."""
    generator = random.Random(0)
    words = partial(generator.choices, tiny_models.WORDS)
    start, lengths = words(k=11), [(14, 9), (1, 2), (3, 17), (6, 1), (2, 5), (19, 12)]
    return [(" ".join(start * (at % 2 == 0) + words(k=a)), " ".join(words(k=b))) for at, (a, b) in enumerate(lengths)]


class Sft:
    settings, recipe = SftSettings, "wholebatch.recipes.sft:SftRecipe"

    @staticmethod
    def load(folder):
        [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
        return getattr(transformers, name).from_pretrained(folder)

    @staticmethod
    def row(first, second):
        return {"messages": [{"role": "user", "content": first}, {"role": "assistant", "content": second}]}

    @staticmethod
    def plain_loss(model):
        losses, vocabulary = [], tiny_models.SPECIAL + tiny_models.WORDS
        for prompt, answer in texts():
            ids = torch.tensor([*map(vocabulary.index, f"<user> {prompt} </s> <assistant> {answer} </s>".split())])
            logits, count = model(input_ids=ids[None], use_cache=False).logits[0], len(answer.split()) + 1
            losses.append(F.cross_entropy(logits[-count - 1 : -1].float(), ids[-count:], reduction="none"))
        return torch.cat(losses).mean()


class Embed:
    settings, recipe = EmbedSettings, "wholebatch.recipes.embed:build"
    load = partial(SentenceTransformer, device="cpu")

    @staticmethod
    def row(first, second):
        return {"query": first, "positive": second}

    @staticmethod
    def plain_loss(model):
        queries, documents = (
            F.normalize(torch.cat([model(model.preprocess([text]))["sentence_embedding"] for text in column]), dim=1)
            for column in zip(*texts(), strict=True)
        )
        return F.cross_entropy(20 * queries @ documents.T, torch.arange(len(queries)))


TASKS = {"sft": Sft, "embed": Embed}

# For the listed types, transformers would replace the tiny tokenizer by a class that reads no word of it.
_OWN_TOKENIZER = patch("transformers.models.auto.tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", set())


@_OWN_TOKENIZER
def run_case(task, base, mode, folder):
    """The errors of one run of the command, and its fast paths."""
    found, errors, own_step = {}, {}, Learner.train_on

    def checked_step(learner, item):
        model = learner.strategy.module
        if "bits" not in MODES[mode]:
            errors["the loaded loss"] = _loss_error(task, model, task.plain_loss(task.load(str(base)).eval()).item())
        if task is Sft and mode == "full":
            errors["causality"] = _effect_of_later_tokens(model)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # While it is zero, A has no gradient.
                torch.nn.init.normal_(parameter, std=0.05)
        (loss := task.plain_loss(model)).backward()
        expected = _take_gradients(model)
        errors["the step's loss"] = abs(learner.step.backward(item.local.batch).loss / loss.item() - 1)
        errors.update([_gradient_error(_take_gradients(model), expected)])
        line = own_step(learner, item)
        found.update(optimizations=learner.step.optimizations, loss=task.plain_loss(model.eval()).item())
        return line

    (data := folder / "rows.jsonl").write_text("".join(json.dumps(task.row(*pair)) + "\n" for pair in texts()))
    flags = _FLAGS | MODES[mode] | ({"merge": True} if task is Sft and mode != "full" else {})
    out = folder / mode
    settings = task.settings(model=str(base), data=str(data), eval_data=str(data), out=out, **flags)
    settings.micro_tokens = _PASS_TOKENS
    try:
        with patch.object(Learner, "train_on", checked_step):
            train(settings, resolve_name(task.recipe))
    except (InputError, RunError) as error:  # Once it has begun to train, a refusal is too late.
        return {"outcome": "wrong" if found else "refused", "message": str(error).replace(str(base), "MODEL")}
    evaluated = json.loads((out / "eval.jsonl").read_text().splitlines()[-1])["loss"]
    errors["the evaluated loss"] = abs(evaluated / found["loss"] - 1)
    for card in sorted({out / "model/README.md", *out.glob("*/README.md")}):
        errors[f"the loss of {card.parent.name}/"] = _loss_error(task, _load_by_card(card), found["loss"])
    limits = {name: _GRADIENT_TOLERANCE if "gradient" in name else _LOSS_TOLERANCE for name in errors}
    faults = [f"{name} is off by {error:.2g}" for name, error in errors.items() if not error <= limits[name]]
    return found | {"outcome": "wrong" if faults else "right", "message": "; ".join(faults), "errors": errors}


def _load_by_card(card):
    code = re.search(r"```python\nfolder = .*?\n(.*?)```", card.read_text(), re.DOTALL)[1]
    exec(code, names := {"folder": str(card.parent)})
    for layer in names["model"].modules():  # On some processors bitsandbytes would compute in bf16.
        layer.support_avx512bf16_for_cpu = False
    return names["model"]


def _loss_error(task, model, expected):
    training = model.training
    with torch.no_grad():
        loss = task.plain_loss(model.eval()).item()
    model.train(training)
    return abs(loss / expected - 1)


@torch.no_grad()
def _effect_of_later_tokens(model):
    ids = torch.arange(10, 40)[None]
    first, second = (model(input_ids=x, use_cache=False).logits[0, -30:-10] for x in (ids, ids.where(ids < 30, 9)))
    return ((first - second).norm() / first.norm()).item()


def _take_gradients(model):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
    model.zero_grad()
    return found


def _gradient_error(found, expected):
    """The worst parameter's, relative to its own norm or to a thousandth of the whole gradient's."""
    floor = 1e-3 * torch.nn.utils.get_total_norm(list(expected.values()))
    errors = torch.stack(
        [(found[name] - grad).norm() / grad.norm().clamp(min=floor) for name, grad in expected.items()]
    )
    return f"the gradient of {list(expected)[errors.argmax()]}", errors.max().item()


def isolated(work, seconds, failure="traceback"):
    """What `work()` returns in a child with a limit on its time and memory. Its output is kept only if it fails."""
    with tempfile.TemporaryFile("w+") as result, tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        if (child := os.fork()) == 0:
            try:
                sys.stdout = sys.stderr = output
                for stream in (1, 2):
                    os.dup2(output.fileno(), stream)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(seconds)
                json.dump(work(), result)
            except Exception as error:
                message = f"{type(error).__name__}: {error}"
                json.dump({"outcome": failure, "message": message, "traceback": traceback.format_exc()}, result)
            finally:
                result.flush()
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        result.seek(0)
        why = f"It took more than {seconds} s." if code == -signal.SIGALRM else f"The process ended with code {code}."
        found = json.loads(result.read() or "null") or {"outcome": failure, "message": why}
    return found | {"seconds": round(time.perf_counter() - began, 2)}


def run_architecture(name, modes=tuple(MODES), seconds=120):
    """The result of each mode under `cases`, or why transformers cannot build the model."""
    command, kind = name.split(":")

    def work():
        if sys.platform == "linux":
            most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _MOST_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
        datasets.config.HF_DATASETS_CACHE = folder / "cache"
        tiny_models.save(kind, folder / "base", causal=command == "sft")
        with _OWN_TOKENIZER, torch.no_grad():
            TASKS[command].plain_loss(TASKS[command].load(str(folder / "base")))
        signal.alarm(0)
        case = partial(run_case, TASKS[command], folder / "base", folder=folder)
        return {"cases": {mode: isolated(partial(case, mode), seconds) for mode in modes}}

    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        return isolated(work, seconds, failure="unbuilt")


def table(results):
    """Architectures whose results are the same share a row."""
    rows, reasons, unbuilt, counts = {}, {}, {}, Counter()
    for name, result in sorted(results.items()):
        command, kind = name.split(":")
        if "cases" not in result:
            unbuilt.setdefault(_shown(result["message"], 90), []).append(name)
            continue
        cases = result["cases"].values()
        counts.update(case["outcome"] for case in cases)
        states = [case["optimizations"] for case in cases if "optimizations" in case]
        paths = [path for path in ("pack", "share", "head") if states and all(x.get(path) == "on" for x in states)]
        outcomes = [result["cases"].get(mode, {}).get("outcome", "") for mode in MODES]
        rows.setdefault((f"`{command}`", *outcomes, ", ".join(paths) or "none"), []).append(kind)
        for case in (case for case in cases if case["outcome"] != "right"):
            reasons.setdefault(f"{case['outcome']}: {_shown(case['message'], 130)}", {})[name] = None
    summary = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("right", "refused", "wrong", "traceback"))
    lines = [
        "# Architectures",
        "",
        f"{counts.total()} cases on transformers {transformers.__version__}: {summary}.",
        "",
    ]
    lines += ["| Command | Full | LoRA | 4 bits | Fast paths | Architectures |", "| --- " * 6 + "|"]
    for cells, kinds in sorted(rows.items(), key=lambda row: (row[0][0] != "`sft`", -len(row[1]))):
        lines.append(f"| {' | '.join(cells)} | {', '.join(kinds)} |")
    lines += [""] * bool(reasons) + [f"- {', '.join(kinds)}, {reason}" for reason, kinds in reasons.items()]
    lines += ["", "Not built at a tiny size, or not run by transformers or sentence-transformers alone:", ""] * bool(
        unbuilt
    )
    return "\n".join(lines + [f"- {', '.join(names)}: {reason}" for reason, names in unbuilt.items()]) + "\n"


def _shown(message, width):
    """Its first sentence, without folders and without the numbers that differ between cases."""
    message = re.sub(r"^StrictDataclass.*\n| by -?0\.\d+", "", message)
    sentence = re.sub(r"'/[^']*'", "MODEL", " ".join(message.split())).partition(". ")[0]
    return f"`{textwrap.shorten(sentence, width, placeholder=' …').replace('`', '')}`"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="model types or commands, as llama, embed:bert, sft")
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES), help="with none, only build")
    parser.add_argument("--jobs", type=int, default=1, help="architectures at a time")
    parser.add_argument("--seconds", type=int, default=120, help="the limit for each case")
    parser.add_argument("--json", type=Path, help="write the results here. With --only, its other results are kept")
    parser.add_argument("--table", type=Path, default=TABLE, help="written once every architecture has a result")
    options = parser.parse_args()
    spellings = {name: {name, *name.split(":")} for name in ARCHITECTURES}
    if unknown := set(options.only or ()).difference(*spellings.values()):
        parser.error(f"--only does not know {', '.join(sorted(unknown))}")
    names = [name for name in ARCHITECTURES if not options.only or spellings[name] & {*options.only}]
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # bitsandbytes and some models would ask it for kernels.
    torch.set_num_threads(1)  # A fork hangs in any OpenMP pool that its parent has started.
    for module in _IMPORTS:
        importlib.import_module(module)
    gc.freeze()  # Or a collection in each child would copy every page of the imports.
    results = json.loads(options.json.read_text()) if options.only and options.json and options.json.exists() else {}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        run = partial(run_architecture, modes=options.modes, seconds=options.seconds)
        for job in as_completed(jobs := {pool.submit(run, name): name for name in names}):
            results[name := jobs[job]] = result = job.result()
            for mode, case in result.get("cases", {"": result}).items():
                print(f"{name:36} {mode:6} {case['outcome']:10} {case['seconds']:5.1f} s {case['message'][:300]}")
            sys.stdout.flush()
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    if len(options.modes) == len(MODES) and results.keys() >= {*ARCHITECTURES}:
        options.table.write_text(table(results))
    cases = [case for name in names for case in results[name].get("cases", {}).values()]
    return any(case["outcome"] in ("wrong", "traceback") for case in cases)


if __name__ == "__main__":
    sys.exit(main())
