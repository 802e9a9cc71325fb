"""A recurrent mixer's short convolution and its gates, in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from hotseat_kernels.interface.recurrence import Convolution, Recurrence


class Convolve:
    """Finds what each input of one step convolves once, for all layers.

    Its indices count a layer's joined inputs: a row of zeros, the step's tokens, and all recent inputs.
    """

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = step = recurrence
        self._counts = step.query_starts.diff()
        sequences = self._count(len(step.starts)).unsqueeze(1)
        taken = (self._counts - step.drafts).unsqueeze(1)
        # [sequences * recent]: the inputs that will be the recent ones after this step.
        self._kept = self._find(sequences, taken + self._count(step.recent) - (step.taps - 1)).flatten()
        owners, offsets = step.places()
        owners = torch.cat((owners, sequences.expand(-1, step.spare).flatten()))
        offsets = torch.cat((offsets, (self._count(step.spare) - step.replays.unsqueeze(1)).flatten()))
        # [taps, inputs]: what each token and each replay convolves, its own input last.
        self._taps = self._find(owners, offsets + self._count(step.taps).unsqueeze(1) - (step.taps - 1))

    def __call__(
        self,
        entered: Tensor,
        rates_and_steps: Tensor | None,
        layer: Convolution,
        states: Tensor,
        first_row: int,
    ) -> tuple[Tensor, Tensor]:
        channels, heads, key_dim = len(layer.taps), len(layer.log_decay), states.shape[1]
        gate_inputs = entered[:, channels : channels + heads] if rates_and_steps is None else rates_and_steps
        inputs = self._joined(torch.cat((entered[:, :channels], gate_inputs), dim=1), states, first_row)

        own = inputs.index_select(0, self._taps[-1])
        convolved = own[:, :channels] * layer.taps[:, -1]
        for tap, sources in enumerate(self._taps[:-1]):
            convolved.addcmul_(inputs.index_select(0, sources)[:, :channels], layer.taps[:, tap])
        if layer.bias is not None:
            convolved += layer.bias
        silu(convolved, inplace=True)
        unit = convolved[:, : layer.unit_heads * key_dim].view(len(own), layer.unit_heads, key_dim)
        unit *= (unit.square().sum(2, keepdim=True) + 1e-6).rsqrt()

        steps = softplus(own[:, -heads:].float() + layer.step_bias).clamp_(layer.least_step, layer.most_step)
        rates = steps if rates_and_steps is None else own[:, channels:-heads].float().sigmoid()
        return convolved.to(entered.dtype), torch.stack((-steps * layer.log_decay.exp(), rates), dim=1)

    def _joined(self, new: Tensor, states: Tensor, first_row: int) -> Tensor:
        """Returns the joined inputs, and stores those that the next step will need."""
        step, width, key_dim = self._recurrence, new.shape[1], states.shape[1]
        padded = width + -width % key_dim
        rows = step.rows(first_row, step.recent * padded // key_dim).flatten()
        recent = states.index_select(0, rows).view(-1, padded)[:, :width].to(new.dtype)
        inputs = torch.cat((new.new_zeros(1, width), new, recent))
        kept = pad(inputs.index_select(0, self._kept).float(), (0, padded - width))
        states.index_copy_(0, rows, kept.view(-1, key_dim))
        return inputs

    def _find(self, sequences: Tensor, offsets: Tensor) -> Tensor:
        """The index of the input this far from a sequence's first token. One outside it gets the zeros."""
        step = self._recurrence
        new = step.query_starts[sequences] + offsets
        old = step.tokens + sequences * step.recent + step.taps - 1 + step.replays[sequences] + offsets
        exists = (step.starts[sequences] + offsets >= 0) & (offsets < self._counts[sequences])
        return (1 + new.where(offsets >= 0, old)) * exists

    def _count(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self._counts.device)
