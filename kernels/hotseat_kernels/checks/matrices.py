"""Random quantized matrices, laid out as each kind of checkpoint is."""

from dataclasses import dataclass

import torch

from hotseat_kernels.interface.linear import Encoding, Quantized

# The size of a typical code, less its zero.
_TYPICAL = {"fp8": 140, "int8": 74, "int4": 5, "fp4": 3}


@dataclass(frozen=True)
class Scheme:
    encoding: Encoding
    # 0 stands for a whole row.
    group: int
    scales: torch.dtype
    zeros: bool = False
    order: bool = False
    column_groups: bool = False

    def random(self, shape: tuple[int, ...], device: torch.device) -> Quantized:
        """A matrix, or a stack, whose products are about as large as its inputs. It uses torch's own seed."""
        *rows, inputs = shape
        group = self.group or inputs
        grid, columns = (*rows, -(-inputs // group)), (*rows[:-1], inputs)
        width = inputs // 2 if self.encoding in ("int4", "fp4") else inputs
        codes = torch.randint(256, (*rows, width), dtype=torch.uint8, device=device)
        if self.encoding == "fp8":
            # Real weights are seldom subnormal, and never one of the two codes for NaN.
            codes.bitwise_or_(64).masked_fill_(codes & 127 == 127, 0)
        size = inputs**-0.5 / _TYPICAL[self.encoding]
        scales, row_scales = torch.rand(grid, device=device).add_(0.5), None
        if self.scales == torch.float8_e4m3fn:
            row_scales = torch.rand(rows, device=device).add_(0.5).mul_(size)
        elif self.scales == torch.uint8:
            scales.mul_(size).log2_().add_(127.5)
        else:
            scales.mul_(size)
        kind, low, high = (torch.int8, -20, 20) if self.encoding == "int8" else (torch.uint8, 0, 17)
        shuffled = torch.rand(columns, device=device).argsort().int()
        return Quantized(
            self.encoding,
            codes,
            scales.to(self.scales),
            group,
            zeros=torch.randint(low, high, grid, dtype=kind, device=device) if self.zeros else None,
            row_scales=row_scales,
            order=shuffled if self.order else None,
            column_groups=shuffled // group if self.column_groups else None,
        )


SCHEMES = {
    "fp8": Scheme("fp8", 0, torch.float32),
    "fp8 blocks": Scheme("fp8", 128, torch.float32),
    "int8": Scheme("int8", 0, torch.bfloat16),
    "int4": Scheme("int4", 32, torch.bfloat16),
    "AWQ": Scheme("int4", 128, torch.float16, zeros=True),
    "GPTQ desc_act": Scheme("int4", 128, torch.float16, zeros=True, order=True),
    "GPTQ desc_act, cut": Scheme("int4", 128, torch.float16, zeros=True, column_groups=True),
    "NVFP4": Scheme("fp4", 16, torch.float8_e4m3fn),
    "MXFP4": Scheme("fp4", 32, torch.uint8),
}
