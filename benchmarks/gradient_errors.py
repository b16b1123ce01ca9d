"""The error of each framework's gradient, with and without its drop-in, on 1 and 2 processes.

    python benchmarks/gradient_errors.py

Tiny random models train on rows of uneven length, in global batches of 16 rows cut into batches of 2. The learning
rate is 0, so every step is compared with one plain pass at the same weights. The error is the largest
‖g − ref‖ / max(‖ref‖, 0.001 × the total norm of ref) of any parameter, step and process; below 1e-4 it is rounding,
and shown as exact. "Short last batch" has 19 rows, and the other cases 16. It runs on the CPU and forks its processes.
"""

import argparse
import gc
import importlib.util
import os
import random
import sys
import tempfile
from functools import partial

import accelerate
import datasets
import huggingface_hub
import lightning
import sentence_transformers as st
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
import trl
from lightning.pytorch.plugins.environments import LightningEnvironment
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

import wholebatch as wb
from wholebatch.integrations import accelerate as exact_accelerate
from wholebatch.integrations import lightning as exact_lightning
from wholebatch.integrations import sentence_transformers as exact_st
from wholebatch.integrations import transformers as exact_hf
from wholebatch.integrations import trl as exact_trl

BATCH, MICRO, WORDS, EXACT = 16, 2, 50, 1e-4
SIZES = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def build(kind, name, **changes):
    torch.manual_seed(0)
    return kind.from_config(hf.AutoConfig.for_model(name, **SIZES | changes))


def tokenizer():
    core = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="0", eos_token="1")


def examples(count, labels=lambda ids: [-100, *ids[1:]], seed=0):
    generator = random.Random(seed)
    texts = [generator.choices(range(2, WORDS), k=generator.randint(3, 30)) for _ in range(count)]
    return [{"input_ids": ids, "labels": labels(ids)} for ids in texts]


def collate(rows):
    def pad(key, filler):
        values = [torch.tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(values, True, filler) if values[0].ndim else torch.stack(values)

    ids = pad("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": pad("labels", -100)}


def own_loss(model, rows):
    return model(**collate(rows)).loss


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def error(found, twin, rows, loss=own_loss):
    """`found` has the gradients of each step. A step that was not taken has the gradient 0."""
    errors = []
    for step, start in enumerate(range(0, len(rows), BATCH)):
        twin.zero_grad()
        loss(twin, rows[start : start + BATCH]).backward()
        expected, got = gradients(twin), found[step] if step < len(found) else {}
        floor = 1e-3 * torch.cat([grad.flatten() for grad in expected.values()]).norm()
        errors += [(got.get(name, 0) - grad).norm() / max(grad.norm(), floor) for name, grad in expected.items()]
    return torch.stack(errors).max().item()


def accumulated():
    return BATCH // MICRO // dist.get_world_size()


def arguments(kind=hf.TrainingArguments, **changes):
    settings = {"per_device_train_batch_size": MICRO, "gradient_accumulation_steps": accumulated()}
    settings |= {"learning_rate": 0.0, "max_grad_norm": 0.0, "num_train_epochs": 1, "save_strategy": "no"}
    return kind("out", train_sampling_strategy="sequential", use_cpu=True, bf16=False, **settings | changes)


def recorded(trainer):
    found = []

    class Record(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            found.append(gradients(model))

    trainer.add_callback(Record())
    trainer.train()
    return found


def trainer(make, rows, exact):
    kind = exact_hf.Trainer if exact else hf.Trainer
    return error(recorded(kind(make(), arguments(), collate, rows)), make(), rows)


def sft(make, exact):
    kind = (exact_trl if exact else trl).SFTTrainer
    rows, settings = examples(BATCH), arguments(trl.SFTConfig, dataset_kwargs={"skip_prepare_dataset": True})
    made = kind(make(), settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer())
    return error(recorded(made), make(), rows)


def pairs(count):
    """Without the digits 0 and 1, at which the tokenizer would split a word for its special tokens."""
    texts = [" ".join(map(str, row["input_ids"])).replace("0", "2").replace("1", "3") for row in examples(3 * count)]
    rows = zip(texts[::3], texts[1::3], texts[2::3], strict=True)
    return [{"prompt": f"{prompt} ", "chosen": f"{one} ", "rejected": f"{other} "} for prompt, one, other in rows]


def sides(rows):
    """The chosen rows, and then the rejected, with labels on the answers."""
    texts = [
        [[*map(int, row[key].split())] for key in ("prompt", side)] for side in ("chosen", "rejected") for row in rows
    ]
    return collate([{"input_ids": [*x, *y, 1], "labels": [*[-100] * len(x), *y, 1]} for x, y in texts])


def dpo(count, types, exact):
    def summed(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        return -F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="none").sum(1)

    def loss(model, rows):
        batch = sides(rows)
        own = summed(model, batch)
        chosen, rejected = (own - summed(reference(), batch).detach()).chunk(2)
        sft = -own[: len(rows)].sum() / (batch["labels"][: len(rows)] != -100).sum()
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean() + sft * ("sft" in types)

    rows, reference = pairs(count), partial(llama, initializer_range=0.18)
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    made = (exact_trl if exact else trl).DPOTrainer(
        llama(), reference(), arguments(trl.DPOConfig, loss_type=types), **data
    )
    return error(recorded(made), llama(), rows, loss)


def reward(count, exact):
    def loss(model, rows):
        batch = sides(rows)
        chosen, rejected = model(batch["input_ids"], batch["attention_mask"]).logits.chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    rows, make = pairs(count), partial(build, hf.AutoModelForSequenceClassification, "llama", num_labels=1)
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    made = (exact_trl if exact else trl).RewardTrainer(make(), arguments(trl.RewardConfig), **data)
    return error(recorded(made), make(), rows, loss)


def summed_logprobs(model, prompts, answers):
    rows = [{"input_ids": p + a, "labels": [-100] * len(p) + a} for p, a in zip(prompts, answers, strict=True)]
    return wb.losses.logprobs(model, collate(rows) | {"attention_mask": None}).sum(1)  # Texts may have the token 0.


def kto(exact):
    """The model has left its reference, or there would be no baseline."""

    def policy():
        model = llama()
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 20
        return model

    def loss(model, rows):
        prompts, answers, good = ([row[key] for row in rows] for key in ("prompt_ids", "completion_ids", "label"))
        ratio, moved = (
            summed_logprobs(model, prompts, x) - summed_logprobs(llama(), prompts, x).detach()
            for x in (answers, answers[-1:] + answers[:-1])
        )
        return (0.1 * (ratio - moved.mean().clamp(min=0).detach()) * (1 - 2 * torch.tensor(good))).sigmoid().mean()

    texts = [" ".join(map(str, row["input_ids"])) + " " for row in examples(2 * BATCH)]
    columns = {"prompt": texts[::2], "completion": texts[1::2], "label": [row % 2 == 0 for row in range(BATCH)]}
    options = {"train_dataset": datasets.Dataset.from_dict(columns), "processing_class": tokenizer()}
    made = (exact_trl if exact else trl).KTOTrainer(policy(), llama(), arguments(trl.KTOConfig), **options)
    return error(recorded(made), policy(), list(made.train_dataset), loss)


def grpo(loss_type, exact):
    """Groups of four stored completions. On the model's own samples, both loss types are one mean over all tokens."""
    prompts, answers = ([row["input_ids"] for row in examples(BATCH, seed=seed)] for seed in (1, 2))
    prompts = [prompts[row // 4] for row in range(BATCH)]

    def stored(mine, _):
        own = slice(dist.get_rank() * len(mine), (dist.get_rank() + 1) * len(mine))
        return {"prompt_ids": prompts[own], "completion_ids": answers[own], "logprobs": None}

    def reward(completion_ids, **_):
        return [ids[0] / WORDS for ids in completion_ids]

    def loss(model, _):
        rewards = torch.tensor(reward(answers)).view(-1, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        return -(advantages.flatten() * summed_logprobs(model, prompts, answers)).sum() / sum(map(len, answers))

    settings = arguments(trl.GRPOConfig, loss_type=loss_type, num_generations=4)
    options = {"processing_class": tokenizer(), "rollout_func": stored}
    data = datasets.Dataset.from_dict({"prompt": ["2"] * (BATCH // 4)})
    made = (exact_trl if exact else trl).GRPOTrainer(llama(), reward, settings, data, **options)
    return error(recorded(made), llama(), answers, loss)


def accelerate_loop(exact):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulated())
    rows, model = examples(BATCH), llama()
    prepared, loader = accelerator.prepare(model, DataLoader(rows, MICRO, collate_fn=collate))
    if exact:
        step = exact_accelerate.Step(accelerator, prepared, wb.losses.causal_lm())
        for window in step.windows(loader):
            step.backward(window)
    else:
        for batch in loader:
            with accelerator.accumulate(prepared):
                accelerator.backward(prepared(**batch).loss)
    return error([gradients(model)], llama(), rows)


def lightning_module(exact):
    def count(batch):
        return (batch["labels"][:, 1:] != -100).sum()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()
            objective = wb.Mean(lambda module, batch: module.model(**batch).loss * count(batch), count)
            self.step = exact_lightning.Step(self, objective)

        def training_step(self, batch, index):
            return self.step.loss(batch) if exact else self.model(**batch).loss

        def on_before_optimizer_step(self, optimizer):
            found.append(gradients(self.model))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    rows, found = examples(BATCH), []
    lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=lightning.pytorch.strategies.DDPStrategy(cluster_environment=LightningEnvironment()),
        accumulate_grad_batches=accumulated(),
        max_epochs=1,
        barebones=True,
    ).fit(Module(), DataLoader(rows, MICRO, sampler=DistributedSampler(rows, shuffle=False), collate_fn=collate))
    return error(found, llama(), rows)


def cached_loss(count, exact):
    def loss(model, rows):
        features = [model.preprocess([row[side] for row in rows]) for side in rows[0]]
        return stock.MultipleNegativesRankingLoss(model)(features, None)

    def in_order(dataset, batch_size, drop_last, **_):
        return st.DefaultBatchSampler(SequentialSampler(dataset), batch_size, drop_last)

    texts = [" ".join(map(str, row["input_ids"])) for row in examples(2 * count)]
    rows = [{"query": query, "answer": answer} for query, answer in zip(texts[::2], texts[1::2], strict=True)]
    stock, model = st.sentence_transformer.losses, st.SentenceTransformer("bert", device="cpu")
    cached = (exact_st if exact else stock).CachedMultipleNegativesRankingLoss
    size = {"per_device_train_batch_size": BATCH // dist.get_world_size(), "gradient_accumulation_steps": 1}
    settings = arguments(st.SentenceTransformerTrainingArguments, batch_sampler=in_order, **size)
    settings.dataloader_drop_last = dist.get_world_size() > 1  # One process is a plain run, not a launched one.
    made = (exact_st if exact else st).SentenceTransformerTrainer(
        model,
        settings,
        train_dataset=datasets.Dataset.from_list(rows),
        loss=cached(model, mini_batch_size=MICRO, gather_across_devices=True),
    )
    return error(recorded(made), st.SentenceTransformer("bert", device="cpu"), rows, loss)


def grad_cache(exact):
    """The original package is measured where it is installed."""
    name = "wholebatch.integrations.grad_cache" if exact else "grad_cache"
    if not importlib.util.find_spec(name):
        return None
    package, losses = importlib.import_module(name), importlib.import_module(f"{name}.loss")

    def loss(model, rows):
        return F.cross_entropy(model(rows[:, 0]) @ model(rows[:, 1]).T, torch.arange(len(rows)))

    torch.manual_seed(0)
    model, rows = torch.nn.Linear(8, 8), torch.randn(BATCH, 2, 8)
    wrapped, mine = torch.nn.parallel.DistributedDataParallel(model), rows.chunk(dist.get_world_size())[dist.get_rank()]
    package.GradCache([wrapped, wrapped], MICRO, losses.DistributedContrastiveLoss())(mine[:, 0], mine[:, 1])
    return error([gradients(model)], model, rows, loss)


llama = partial(build, hf.AutoModelForCausalLM, "llama")
mixtral = partial(build, hf.AutoModelForCausalLM, "mixtral", output_router_logits=True, router_aux_loss_coef=0.02)
CASES = {
    "Trainer, causal LM": partial(trainer, llama, examples(BATCH)),
    "Trainer, causal LM, short last batch": partial(trainer, llama, examples(19)),
    "Trainer, BERT classifier": partial(
        trainer, partial(build, hf.AutoModelForSequenceClassification, "bert"), examples(BATCH, lambda ids: ids[0] % 2)
    ),
    "Trainer, BERT token classifier": partial(
        trainer,
        partial(build, hf.AutoModelForTokenClassification, "bert"),
        examples(BATCH, lambda ids: [token % 2 for token in ids]),
    ),
    "Trainer, BERT masked LM": partial(trainer, partial(build, hf.AutoModelForMaskedLM, "bert"), examples(BATCH)),
    "Trainer, Mixtral with balance loss": partial(trainer, mixtral, examples(BATCH)),
    "TRL `SFTTrainer`, causal LM": partial(sft, llama),
    "TRL `SFTTrainer`, Mixtral with balance loss": partial(sft, mixtral),
    "TRL `DPOTrainer`": partial(dpo, BATCH, ["sigmoid"]),
    "TRL `DPOTrainer`, short last batch": partial(dpo, 19, ["sigmoid"]),
    "TRL `DPOTrainer`, with its `sft` term": partial(dpo, BATCH, ["sigmoid", "sft"]),
    "TRL `RewardTrainer`": partial(reward, BATCH),
    "TRL `RewardTrainer`, short last batch": partial(reward, 19),
    "TRL `KTOTrainer`": kto,
    "TRL `GRPOTrainer`": partial(grpo, "dapo"),
    "TRL `GRPOTrainer`, `bnpo`": partial(grpo, "bnpo"),
    "Accelerate `accumulate`, mean loss per batch": accelerate_loop,
    "Lightning `accumulate_grad_batches`, mean loss per batch": lightning_module,
    "sentence-transformers, cached loss": partial(cached_loss, BATCH),
    "sentence-transformers, cached loss, short last batch": partial(cached_loss, 19),
    "GradCache, distributed loss": grad_cache,
}


def on_rank(rank, world, folder, case, exact, results):
    gc.freeze()  # Trainers collect garbage as they start, which with all frameworks loaded takes a second.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world)
    os.chdir(folder)
    with open(os.devnull, "w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    results.put(case(exact))
    dist.barrier()


def measure(case, exact, world):
    results = torch.multiprocessing.get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        for part in (build(hf.AutoModel, "bert"), tokenizer()):
            part.save_pretrained(f"{folder}/bert")
        shared = (world, folder, case, exact, results)
        torch.multiprocessing.start_processes(on_rank, shared, world, start_method="fork")
    errors = [results.get() for _ in range(world)]
    return "not installed" if None in errors else "exact" if max(errors) < EXACT else f"{max(errors):.2g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    words = parser.parse_args().words or [""]
    torch.set_num_threads(1)  # A fork hangs in any OpenMP pool that its parent has started.
    hf.logging.disable_progress_bar()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports every trainer that it builds.
    packages = (torch, hf, trl, accelerate, lightning, st)
    print(", ".join(f"{package.__name__} {package.__version__}" for package in packages), end="\n\n")
    print("| Framework and loss | Stock, 1 process | Stock, 2 processes | Drop-in, 1 process | Drop-in, 2 processes |")
    print("| --- " * 5 + "|")
    for name, case in CASES.items():
        if any(word in name for word in words):
            sys.stdout.flush()
            print("|", " | ".join([name, *(measure(case, exact, world) for exact in (0, 1) for world in (1, 2))]), "|")
