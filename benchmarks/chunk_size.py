"""Gradient caching at chunk size 1 inside `Trainer.compute_loss`, and the same training written with `objective=`.

    python benchmarks/chunk_size.py medquad/train.jsonl

The file has one JSON object per line, with `question` and `answer`. `chunk-1-replayed` runs every row twice, as the
`grad_cache` package does. `chunk-1` is the `GradCache` drop-in, which keeps the graphs that fit. The first loss is
without dropout, so the contenders must agree on it; the others differ by their dropout draws.
"""

from functools import partial

import trainers

SCALE = 20.0


def encode(model, texts):
    import torch.nn.functional as F

    return F.normalize((model(**texts).last_hidden_state * texts["attention_mask"].unsqueeze(-1)).sum(1), dim=-1)


def replayed(model, inputs):
    from wholebatch.integrations.grad_cache.functional import cached, cat_input_tensor
    from wholebatch.integrations.grad_cache.loss import SimpleContrastiveLoss

    def rows(texts):
        return [{name: x[row : row + 1] for name, x in texts.items()} for row in range(len(texts["input_ids"]))]

    sides = [[cached(encode)(model, row) for row in rows(texts)] for texts in inputs.values()]
    loss = cat_input_tensor(SimpleContrastiveLoss(scale=SCALE))(*([reps for reps, _ in side] for side in sides))
    loss.backward()
    for reps, closure in sides[0] + sides[1]:
        closure(reps)
    return loss.detach()


def drop_in(model, inputs):
    from wholebatch.integrations.grad_cache import GradCache
    from wholebatch.integrations.grad_cache.loss import SimpleContrastiveLoss

    class Pooled(GradCache):
        model_call = staticmethod(encode)

    return Pooled([model, model], chunk_sizes=1, loss_fn=SimpleContrastiveLoss(scale=SCALE))(*inputs.values())


def train(options, cache=None):
    import transformers

    import wholebatch as wb
    from wholebatch.integrations.transformers import Trainer

    class Caching(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return cache(self.model, inputs).requires_grad_()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenize = partial(tokenizer, padding=True, truncation=True, max_length=options.max_length, return_tensors="pt")

    def collate(rows):
        return {side: dict(tokenize([row[side] for row in rows])) for side in ("query", "positive")}

    kind = Caching if cache else partial(Trainer, objective=wb.losses.info_nce(encode, scale=SCALE))
    model = transformers.AutoModel.from_pretrained(options.model)
    return trainers.losses(
        options,
        transformers.TrainingArguments,
        lambda arguments: kind(model, arguments, collate, trainers.pairs(options)),
        remove_unused_columns=False,
    )


CONTENDERS = {
    "chunk-1-replayed": partial(train, cache=replayed),
    "chunk-1": partial(train, cache=drop_in),
    "objective": train,
}

if __name__ == "__main__":
    trainers.main(__doc__, CONTENDERS)
