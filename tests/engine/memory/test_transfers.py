"""The copies that only a GPU makes, on tensors that claim to be on one, under the rules of a stream."""

from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from hotseat_engine.memory.transfers import Download, Stopwatch, upload


class Stream(TorchFunctionMode):
    """Refuses a copy that would wait for the device. Others end only when an event after them is awaited."""

    def __init__(self):
        super().__init__()
        self._pinned, self._copies = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.pin_memory:
            return self._pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return self._pin(function(*args, **kwargs).fill_(-1))
        if function in (torch.Tensor.to, torch.Tensor.copy_):
            assert kwargs == {"non_blocking": True}
            assert any(args[0] is each for each in self._pinned)
            target, source = args if function is torch.Tensor.copy_ else (torch.zeros_like(args[0]), args[0])
            self._copies.append((target.numpy(), source.numpy()))
            return target
        return function(*args, **kwargs)

    def record_event(self):
        before, self._copies = self._copies, []

        def synchronize():
            while before:
                target, source = before.pop(0)
                target[:] = source

        return SimpleNamespace(query=lambda: not before, synchronize=synchronize)

    def _pin(self, tensor):
        self._pinned.append(tensor)
        return tensor


def test_values_go_to_a_gpu_and_back_with_no_wait_until_they_are_wanted():
    with (
        Stream() as stream,
        mock.patch.object(torch.cuda, "current_stream", lambda: stream),
        mock.patch.object(torch.Tensor, "is_cuda", new=True),
    ):
        download = Download(upload([3, 1, 4], torch.device("cuda", 0)))
        assert not download.arrived()
        assert download.wait().tolist() == [3, 1, 4]
        assert download.arrived()


def test_a_stopwatch_on_a_gpu_reads_the_streams_own_clock_and_never_waits():
    clock = iter([250.0, 550.0])

    class Event:
        def __init__(self, *, enable_timing):
            assert enable_timing

        def elapsed_time(self, end):
            return end.milliseconds - self.milliseconds

    def record_event(event):
        event.milliseconds = next(clock)
        return event

    with (
        mock.patch.multiple(
            torch.cuda, Event=Event, current_stream=lambda: SimpleNamespace(record_event=record_event)
        ),
        mock.patch.object(torch.Tensor, "is_cuda", new=True),
    ):
        stopwatch = Stopwatch(torch.empty(0))
        stopwatch.stop()
    assert stopwatch.seconds == 0.3
