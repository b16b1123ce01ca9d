"""8-bit layers whose output for a row does not depend on the rows beside it, or on rounding.

bitsandbytes rounds a layer's input to 8 bits too, except in the columns where any row of the pass has an outlier. With
that exception rows affect each other. Without it outliers swamp the rest, and the least difference between layouts
still tips some value to its neighbour. So only the weights stay in 8 bits, as with 4.
"""

from torch import nn

from wholebatch.parallel.quantised import Code


def keep_inputs_whole(model: nn.Module) -> None:
    """Make each 8-bit layer of `model` compute `F.linear(x, dequantised weight, bias)`."""
    for layer in model.modules():
        if type(layer).__name__ == "Linear8bitLt" and (code := Code.of(layer)):
            code.install(layer)
