"""The sizes at which the comparisons run: real models, and toys for the tests."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.speed import synthetic
from benchmarks.speed.work import Work


@dataclass(frozen=True)
class Scale:
    embed: Work
    sft: Work
    dpo: Work
    """Its rows are pairs, with `prompt`, `chosen` and `rejected`."""
    grpo: Work
    """Its rows have `prompt`, `completion` and `reward`, four for each prompt."""
    trials: Work
    """Four transcripts of one task, each with a `reward`."""
    transcript: Work
    """A row for each answer of one transcript."""
    turns: Work
    """Short rows of several transcripts."""
    both_precisions: tuple[Work, Work]
    """For `embed` and `sft`."""
    little: float
    """Bytes of memory that make wholebatch replay most passes."""
    much: float
    peer_tokens: int
    trainer_rows: int
    system_tokens: int
    loss_shape: tuple[int, int]
    data_rows: int
    product: int
    """The side of the matrices that measure the machine's peak."""
    rounds: int = 3
    start: str = "spawn"


def cpu(key):
    """A line of Linux's description of the processor."""
    file = Path("/proc/cpuinfo")
    lines = [line.partition(":") for line in file.read_text().splitlines()] if file.exists() else []
    return next((value.strip() for name, _, value in lines if name.strip() == key), "")


def _agent(model, data, answers):
    return Work(model, data, answers, answers=(0, answers)), Work(model, data, 8, answers=(1, 2))


def real(data, folder):
    embed = Work("sentence-transformers/all-MiniLM-L6-v2", data / "medquad/train.jsonl", 256)
    sft = Work("HuggingFaceTB/SmolLM2-135M-Instruct", data / "gsm8k/train.jsonl", 32)
    small_embed, small_sft = replace(embed, rows=64), replace(sft, rows=16)
    if "bf16" not in cpu("flags"):  # Without such instructions, bf16 can be a hundred times slower.
        small_embed = replace(
            embed, model=synthetic.model(folder / "bert", "bert", 64, 2, tokenizer=embed.model), rows=32
        )
        made_up = synthetic.data(folder / "chats.jsonl", 64, 60, 130)
        small_sft = Work(synthetic.model(folder / "llama", "llama", 64, 2, vocabulary=2048), made_up, 16)
    agent = _agent(sft.model, data / "tau_bench/airline.jsonl", 15)
    policy = Work(sft.model, data / "gsm8k/rollouts.jsonl", 32), Work(sft.model, agent[0].data, 4)
    works = embed, sft, Work(sft.model, data / "gsm8k/preferences.jsonl", 16), *policy, *agent
    return Scale(*works, (small_embed, small_sft), 2e9, 16e9, 1024, 2, 256, (65_536, 384), 20_000, 2048)


def toy(data, folder):
    texts = synthetic.data(folder / "texts.jsonl", 64, 4, 8)
    embed = Work(synthetic.model(folder / "bert", "bert", 16, 1), texts, 16, max_length=24)
    sft = Work(synthetic.model(folder / "llama", "llama", 16, 1), texts, 8)
    agent = _agent(sft.model, synthetic.transcripts(folder / "transcripts.jsonl", 8, 3), 3)
    policy = Work(sft.model, synthetic.rollouts(folder / "rollouts.jsonl", 8), 32), Work(sft.model, agent[0].data, 4)
    works = embed, sft, Work(sft.model, synthetic.preferences(folder / "preferences.jsonl", 8), 8), *policy, *agent
    return Scale(*works, (embed, sft), 2e9, 4e9, 64, 2, 16, (256, 8), 64, 64, rounds=1, start="forkserver")


SCALES = {"real": real, "toy": toy}
