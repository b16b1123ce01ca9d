"""Teach a tiny random Llama to reverse three digits, from rewards alone. It downloads nothing.

python examples/reinforce.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import wholebatch as wb

DIGITS, LENGTH, PROMPTS, GROUP = 5, 3, 64, 4


@torch.no_grad()
def sample(model, ids):
    for _ in range(LENGTH):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1].softmax(-1).multinomial(1)], 1)
    return ids


def total(logprobs, rows):
    """The policy gradient, summed over some rows. Any other function of `logprobs` may take its place."""
    return -(rows["advantage"] * logprobs.sum(1)).sum()


def count(rows):
    return (rows["labels"] != -100).sum()


def main(steps=200):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=DIGITS, initializer_range=0.15, **sizes))
    step = wb.Step(model, wb.losses.token_loss(total, count))  # A group's prompt runs once.
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    history = []
    for number in range(1, steps + 1):
        prompts = torch.randint(DIGITS, (PROMPTS, LENGTH)).repeat_interleave(GROUP, 0)
        ids = sample(model, prompts)

        rewards = (ids[:, LENGTH:] == prompts.flip(1)).float().mean(1).view(PROMPTS, GROUP)
        advantage = (rewards - rewards.mean(1, keepdim=True)).flatten()

        labels = ids.where(torch.arange(2 * LENGTH) >= LENGTH, -100)
        step.backward({"input_ids": ids, "labels": labels, "advantage": advantage})
        optimizer.step()
        optimizer.zero_grad()

        history.append(rewards.mean().item())
        if number == 1 or number % 20 == 0:
            print(f"step {number}: reward {history[-1]:.2f}")
    return history


if __name__ == "__main__":
    main()
