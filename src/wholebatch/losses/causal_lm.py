"""Next-token cross-entropy for Hugging Face causal language models, with or without PEFT."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from wholebatch.batching.input_spec import Carrying
from wholebatch.batching.tree import TreePass
from wholebatch.losses.balance import LoadBalancingLoss
from wholebatch.losses.own_loss import own_loss, require_plain_loss, signature
from wholebatch.losses.runner import Prepared, Runner, Tree, allowed_paths
from wholebatch.objectives import Mean, ModelContext, Objective, Summed


def causal_lm(*, fast: bool | Collection[str] = True) -> Objective:
    """Equals `model(**batch).loss` on the global batch: the next token's cross-entropy, averaged over all targets.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), torch.randint(32, (6, 10))
    >>> step = wb.Step(model, wb.losses.causal_lm(), micro_rows=2)
    >>> loss = step.backward({"input_ids": ids, "labels": ids}).loss
    >>> abs(loss - model(input_ids=ids, labels=ids).loss.item()) < 1e-5
    True
    >>> step.optimizations["pack"], step.optimizations["lora"]
    ('on', 'it has no layer of that form')

    Without `labels`, every attended token after the first is a target. Where `position_ids` restart inside a row, a new
    document begins. A mixture of experts with `output_router_logits` set adds the term `balance`, weighted by the
    model's own coefficient. A model that adds anything else to its loss is refused.

    Args:
        fast: True, False, or the fast paths to allow, out of `trim`, `pack`, `share`, `attention`, `tail`, `head`,
            `lora`, `norm`, `rotary` and `gate`. Each is on only if it gives the model's own results in a trial.
    """
    return _CausalLM(allowed_paths(fast))


class _CausalLM(Objective):
    def __init__(self, allowed: frozenset[str]) -> None:
        self._allowed, self.reference = allowed, own_loss

    def bind(self, context: ModelContext) -> Mean | Summed:
        sample, options = context.sample(""), signature(context.model)[1]
        balance = LoadBalancingLoss.of(context, sample, options)
        if balance or (isinstance(sample, Mapping) and sample.get("output_router_logits") is False):
            options |= {"output_router_logits": bool(balance)}
        require_plain_loss(context, sample, options, bool(balance))
        runner = Runner(context, self._allowed, sample, options)
        spec = runner.spec(runner.prepare, _link, ties_rows=bool(balance))
        common: dict[str, Any] = {"spec": spec, "optimizations": runner.optimizations}

        def total(model: nn.Module, micro: Prepared, *earlier: Carrying) -> Any:
            logprobs, output, state = runner.run(model, micro, earlier, summed=True)
            value: Any = -(logprobs if micro.repeats is None else logprobs * micro.repeats.to(logprobs.device)).sum()
            if balance:
                value = {"loss": value, "targets": micro.total} | balance.sums(output, micro.tokens)
            return Carrying(value, state) if state else value

        if not balance:
            return Mean(total, lambda micro: micro.total, finite=True, **common)

        def loss(model: nn.Module, sums: Mapping[str, Any]) -> dict[str, Tensor]:
            return {"loss": sums["loss"] / sums["targets"], "balance": balance.loss(sums)}

        def count(sums: Mapping[str, Any]) -> dict[str, int]:
            return {"loss": sums["targets"], "balance": int(sums["tokens"]) if sums["targets"] else 0}

        return Summed(total, loss, count, weights={"balance": balance.coefficient}, **common)


def _link(tree: Tree) -> list[TreePass]:
    return [TreePass(x, [index for index, _ in cut.reads]) for x, cut in zip(tree.passes, tree.cuts, strict=True)]
