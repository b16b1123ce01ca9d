"""The reward loss against one plain pass."""

import language_models
import pytest
import torch
import torch.nn.functional as F
import transformers

import wholebatch as wb


def classifier(name, **changes):
    kind = transformers.AutoModelForSequenceClassification
    return language_models.build(name, kind, **{"num_labels": 1, "num_hidden_layers": 1} | changes).double()


def rows(pad):
    mask = torch.arange(14) < torch.tensor([3, 12, 5, 4, 9, 2, 7, 7])[:, None]
    ids = torch.randint(4, 64, mask.shape, generator=torch.Generator().manual_seed(0)).where(mask, pad)
    ids[7] = ids[6]
    return {"input_ids": ids, "attention_mask": mask.long()}


@pytest.mark.parametrize(("name", "pad", "margins"), [("llama", 2, True), ("bert", 0, False)])
def test_it_equals_one_pass_and_is_trimmed(name, pad, margins):
    model, batch, margin = classifier(name, pad_token_id=pad), rows(pad), torch.arange(4.0) * margins
    chosen, rejected = model(**batch).logits.view(-1, 2).T
    loss = -F.logsigmoid(chosen - rejected - margin).mean()
    expected = torch.autograd.grad(loss, list(model.parameters()))

    step = wb.Step(model, wb.losses.reward(), micro_rows=3)
    result = step.backward(batch | {"margin": margin.repeat_interleave(2)} if margins else batch)
    assert result.terms == pytest.approx(
        {"loss": loss.item(), "accuracy": ((chosen > rejected)[:3].sum().item() + 0.5) / 4}
    )
    assert result.loss == pytest.approx(loss.item()) and step.optimizations["trim"] == "on"
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))


def test_a_model_with_several_labels_is_refused():
    with pytest.raises(ValueError, match="num_labels=1"):
        wb.Step(classifier("llama", num_labels=2), wb.losses.reward()).backward(rows(0))
