"""The cached ranking loss of sentence-transformers and its drop-in, both in the stock trainer.

    python benchmarks/drop_in.py medquad/train.jsonl

The file has one JSON object per line, with `question` and `answer`. The first loss is without dropout, so the
contenders must agree on it; the others differ by their dropout draws.
"""

from functools import partial

import trainers


def train(options, ours, **limits):
    import sentence_transformers as st
    from datasets import Dataset

    if ours:
        from wholebatch.integrations.sentence_transformers import CachedMultipleNegativesRankingLoss
    else:
        from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

        limits = {"mini_batch_num_tokens": options.peer_tokens}

    model = st.SentenceTransformer(options.model)
    model.max_seq_length = options.max_length
    loss, data = CachedMultipleNegativesRankingLoss(model, **limits), Dataset.from_list(trainers.pairs(options))
    return trainers.losses(
        options,
        st.SentenceTransformerTrainingArguments,
        lambda arguments: st.SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=loss),
    )


CONTENDERS = {
    "stock": partial(train, ours=False),
    "drop-in": partial(train, ours=True),
    "drop-in-2GB": partial(train, ours=True, memory=2e9),
}

if __name__ == "__main__":
    explanation = "the stock loss's mini_batch_num_tokens"
    trainers.main(
        __doc__, CONTENDERS, lambda p: p.add_argument("--peer-tokens", type=int, default=1024, help=explanation)
    )
