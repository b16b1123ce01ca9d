"""GRPO's update with LoRA. Both trainers are handed the same stored completions in every step, and generate nothing.

The loss type is `dr_grpo`, whose denominator lets TRL pad one group at a time and still have the whole batch's loss.
"""

import json
import os
import random
import tempfile
from collections import defaultdict

import torch

from benchmarks.speed import sft, workers

GROUP, RATE = 4, 1e-5


def _groups(work, key):
    found = defaultdict(list)
    for row in work.read():
        found[row[key]].append(row)
    return list(found.values())


def answers(work, tokenizer):
    """Groups of rows. Each is a prompt, a completion, which tokens of that are the model's, and a reward."""
    for group in random.Random(0).sample(_groups(work, "prompt"), work.rows // GROUP):
        turns = [{"role": "user", "content": group[0]["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        completions = [tokenizer.encode(row["completion"].strip() + tokenizer.eos_token) for row in group]
        yield [(prompt, ids, [1] * len(ids), row["reward"]) for ids, row in zip(completions, group, strict=True)]


def trials(work, tokenizer):
    """Those of the shortest task whose rewards differ. All that follows the system prompt is the completion."""
    unequal = [group for group in _groups(work, "task") if len({row["reward"] for row in group}) > 1]
    rows = []
    for row in min(unequal, key=lambda group: len(json.dumps(group))):
        turns = [x | {"content": json.dumps(x["tool_calls"])} if x["content"] is None else x for x in row["messages"]]
        prompt = ids = tokenizer.apply_chat_template(turns[:1])["input_ids"]
        own = []
        for end, turn in enumerate(turns[1:], 2):
            before, ids = len(ids), tokenizer.apply_chat_template(turns[:end])["input_ids"]
            own += [int(turn["role"] == "assistant")] * (len(ids) - before)
        rows.append((prompt, ids[len(prompt) :], own, row["reward"]))
    yield rows


def trainer(work, read, micro_rows=None, generated=GROUP):
    """TRL's, which pads `generated` rows together; or without `micro_rows`, the drop-in at its defaults."""
    import datasets
    import transformers
    import trl

    from wholebatch.integrations.trl import GRPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32, use_cache=False)
    groups = sorted(read(work, tokenizer), key=lambda group: len(group[0][0]))

    def stored(prompts, _):
        rows = [groups[int(prompt)][at % GROUP] for at, prompt in enumerate(prompts)]
        columns = zip(("prompt_ids", "completion_ids", "env_mask", "rewards"), zip(*rows, strict=True), strict=True)
        return {name: list(column) for name, column in columns} | {"logprobs": None}

    def reward(rewards, **_):
        return rewards

    def report(record):
        """On the model's own samples the loss does not depend on the model. The gradient's norm does."""
        workers.pause(record | {"losses": [record["norm"]]})

    changes = {"loss_type": "dr_grpo", "num_generations": GROUP, "learning_rate": RATE, "shuffle_dataset": False}
    changes |= {"train_sampling_strategy": "random", "generation_batch_size": generated if micro_rows else work.rows}
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        made = (trl.GRPOTrainer if micro_rows else GRPOTrainer)(
            sft.adapt(model),
            reward,
            trl.GRPOConfig(folder, **sft.arguments(work, micro_rows or work.rows) | changes),
            datasets.Dataset.from_dict({"prompt": list(map(str, range(len(groups))))}),
            processing_class=tokenizer,
            rollout_func=stored,
        )
        sft.train(made, {"rows": work.rows}, report)
