"""The model's sums and gathers across ranks: by NCCL between GPUs, and by gloo between CPU devices."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

from hotseat_engine.worker.distributed.peers import TIMEOUT

_NCCL_SETTINGS = {
    # Ranks are on one machine, and nothing else is to reach them.
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    # Each algorithm has buffers of its own, which a sleeper would keep. The first sum makes the ring's.
    "NCCL_ALGO": "Ring",
    # Multicast would be set up all the same, and is fatal where the fabric manager refuses it.
    "NCCL_NVLS_ENABLE": "0",
    # The front watches the ranks. torch's own monitor would end one that is only being loaded slowly.
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # torch's watchdog would abort at a CUDA error, perhaps before the worker has told the front which it was.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
# NCCL chooses its protocol, and loads that one's kernel, by the size of the message.
_WARMING_ELEMENTS = (1, 2**10, 2**16, 2**22)
# Up to this size, gloo's time goes into the hops of its ring, and not into the bytes.
_SMALL_BYTES = 2**18


class Nccl:
    """Owns the NCCL communicator. That can stay through a sleep, since it never sees an arena's address."""

    def __init__(self, device: torch.device, ranks: int, *, peer_to_peer: bool) -> None:
        for name, value in _NCCL_SETTINGS.items():
            os.environ.setdefault(name, value)
        if not peer_to_peer:
            os.environ["NCCL_P2P_DISABLE"] = "1"
        self._ranks = ranks
        self._group = dist.new_group(backend="nccl", timeout=TIMEOUT, device_id=device)
        for elements in _WARMING_ELEMENTS:
            self.all_gather(self.all_reduce(torch.zeros(elements, device=device)))
        # The calls only queue work, and it is that work which hangs where peer-to-peer is broken.
        torch.cuda.synchronize()

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self._group)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self._ranks, *x.shape)
        dist.all_gather(list(gathered), x.contiguous(), group=self._group)
        return gathered


class Gloo:
    """The collectives between CPU ranks, over the process group in which `Peers` has met."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        if x.nbytes <= _SMALL_BYTES:
            return self.all_gather(x).sum(dim=0, dtype=x.dtype)
        dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Gathers in one hop, in which each rank sends to every other."""
        gathered = x.new_empty(self._ranks, *x.shape)
        if x.numel():
            dist.all_to_all_single(gathered, x.expand_as(gathered).contiguous())
        return gathered
