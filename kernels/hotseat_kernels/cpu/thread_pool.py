"""The threads that share a kernel's tasks.

OpenMP would wait for every thread at each of a step's hundreds of calls, so that one busy core halves the
speed of the rest. Here the caller offers tickets, starts working, and waits only for threads that took one.
"""

import ctypes
import threading
from array import array

import torch
from llvmlite import ir

from hotseat_kernels.cpu.compiler import Compiled
from hotseat_kernels.cpu.language import ADDRESS, INT, WORD, Code, Pointer, Value, Variable

# Indices into the int64 array that all threads share: the calls, how many words they take, the call under
# way, and two semaphores with a cache line each.
_CALLS, _CALLS_WORDS, _CALL, _TICKETS, _FINISHED, _WORDS = 0, 1, 2, 8, 16, 24
# The words of a call.
_FUNCTION, _ARGUMENT, _HELPERS, _CALL_WORDS = range(4)
# How often a thread polls before it sleeps. A helper yields its core between polls, and polls for long enough
# to span the gap between two steps.
_HELPER_TRIES, _CALLER_TRIES = 2_000, 30_000
# Kernels keep a few Mi of scratch on the stack, and under `ulimit -s unlimited` a thread gets only 2Mi.
_STACK_BYTES = 16 * 2**20


class ThreadPool:
    """Owns the helper threads, which it starts on demand, and the array through which it hands them calls.

    Both sides run as compiled code, so neither needs the GIL. Read `_lead` and `_help` next.
    """

    def __init__(self) -> None:
        self._shared = (ctypes.c_int64 * _WORDS)()
        for semaphore in (_TICKETS, _FINISHED):
            ctypes.CDLL(None).sem_init(ctypes.byref(self._shared, 8 * semaphore), 0, 0)
        self._lead, self._help = Compiled(_lead), Compiled(_help)
        self._lock, self._started = threading.Lock(), 0

    def run(self, calls: "array[int]", helpers: int) -> None:
        """Makes the calls in order, each on this thread and on the helpers that wake before it has ended.

        A call is three words: a function's address, that of its arguments, and how many helpers it asks for.
        None may ask for more than `helpers`.
        """
        shared = self._shared
        with self._lock:
            while self._started < helpers:
                self._start_helper()
            shared[_CALLS], shared[_CALLS_WORDS] = calls.buffer_info()
            self._lead.call(shared)

    def _start_helper(self) -> None:
        helper = threading.Thread(target=self._help.call, args=(self._shared,), name="kernels", daemon=True)
        usual = threading.stack_size(_STACK_BYTES)
        try:
            helper.start()
        finally:
            threading.stack_size(usual)
        self._started += 1


def _lead(code: Code) -> None:
    for at in code.range(0, code.args[_CALLS_WORDS], _CALL_WORDS):
        (code.args + _CALL).store(code.args[_CALLS] + at * 8)
        call = _words(code.args[_CALL])
        # The count of the tasks that have been taken starts anew, so that a call can be made again.
        _words(call[_ARGUMENT]).store(code.integer(0))
        for _ in code.range(0, call[_HELPERS]):
            _semaphore(code, "sem_post", _TICKETS)
        _work(code)
        for _ in code.range(0, call[_HELPERS]):
            # A ticket is either taken back, or its holder is waited for.
            with code.when(_semaphore(code, "sem_trywait", _TICKETS) < 0):
                _take(code, _FINISHED, _CALLER_TRIES, yields=False)


def _help(code: Code) -> None:
    for _ in code.loop(lambda: code.integer(0), 1):
        _take(code, _TICKETS, _HELPER_TRIES, yields=True)
        _work(code)
        _semaphore(code, "sem_post", _FINISHED)


def _work(code: Code) -> None:
    call, kind = _words(code.args[_CALL]), ir.FunctionType(ir.VoidType(), [ADDRESS])
    function = code.builder.inttoptr(call[_FUNCTION].value, kind.as_pointer())
    code.builder.call(function, [_words(call[_ARGUMENT]).address])


def _words(address: Value) -> Pointer:
    return Pointer(address.code, address.code.builder.inttoptr(address.value, ADDRESS), torch.int64)


def _take(code: Code, semaphore: int, tries: int, *, yields: bool) -> None:
    result, left = Variable(_semaphore(code, "sem_trywait", semaphore)), Variable(code.integer(tries))
    for _ in code.loop(lambda: result.now, 0):
        left.now -= 1
        if yields:
            code.call("sched_yield", WORD)
        result.now = _semaphore(code, "sem_trywait", semaphore)
        with code.when(result.now < 0), code.when(left.now < 0):
            # A signal ends this early, and then the loop goes on.
            result.now = _semaphore(code, "sem_wait", semaphore)


def _semaphore(code: Code, operation: str, semaphore: int) -> Value:
    """Calls a POSIX semaphore function, which returns 0, or -1 if it fails."""
    return Value(code, code.builder.sext(code.call(operation, WORD, (code.args + semaphore).address), INT))
