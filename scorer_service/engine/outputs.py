"""Where values leave a transformers model: its output layer, and taps on its decoder layers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scorer_service.engine.projection import Projection

BLOCK_ROWS = 2**14  # Of the vocabulary, so that its weights are never all widened at once.


class OutputLayer(nn.Module):
    """Gives logits in fp32: in bf16, those near 20 lie 0.125 apart, which makes ties."""

    def __init__(self, source: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = source.weight, source.bias
        blocks = self.weight.split(BLOCK_ROWS) if self.weight.is_cpu else ()
        with ThreadPoolExecutor(2) as threads:  # Packing uses one core. More would take memory.
            self._blocks = list(threads.map(lambda w: Projection(w.float(), None, True), blocks))

    def forward(self, hidden: Tensor) -> Tensor:
        rows, weight = hidden.flatten(0, -2), self.weight
        if not len(rows):
            logits = rows.new_empty(0, len(weight))
        elif self._blocks:
            logits = torch.cat([block.forward(rows) for block in self._blocks], 1)
        elif weight.dtype == torch.float32:
            logits = rows @ weight.T
        else:
            logits = torch.mm(rows.to(weight.dtype), weight.T, out_dtype=torch.float32)
        if self.bias is not None:
            logits += self.bias
        return torch.unflatten(logits, 0, hidden.shape[:-1])


def give_logits_in_float32(model: Any) -> None:
    """The model still applies its own scaling and caps afterwards."""
    if type(output := model.get_output_embeddings()) is nn.Linear:
        model.set_output_embeddings(OutputLayer(output))


def decoder_layers(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    lists = (m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList))
    return next((layers for layers in lists if len(layers) == count), nn.ModuleList())


@contextlib.contextmanager
def tapping(
    model: Any, layers: Iterable[int], take: Callable[[int, Tensor], None]
) -> Iterator[None]:
    """While open, `take` gets each of those layers' numbers and outputs, as [tokens, hidden]."""

    def hook(layer: int, _module: nn.Module, _inputs: object, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        take(layer, hidden.flatten(0, -3)[0])  # Where there are several streams, the first.

    sources = [*list(decoder_layers(model))[:-1], model.get_decoder()]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(sources[layer - 1].register_forward_hook(partial(hook, layer)))
        yield


def to_host(values: Tensor) -> Tensor:
    values = values.cpu()
    if not values.isfinite().all():
        raise FloatingPointError("the model gave a value that is not finite")
    return values
