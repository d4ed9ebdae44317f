"""Runs many micro-batches through a model one layer at a time, for weights that are costly to make."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import nn

T = TypeVar("T")


def layer_by_layer(
    passes: Sequence[Callable[[], T]],
    layers: Iterable[nn.Module],
    device: torch.device,
    after_layer: Callable[[], None],
) -> list[T]:
    """Returns the results of forward `passes`, all of which go through a layer before any enters the next.

    Each pass is a thread that waits at the start of every layer. Only one runs at a time, in order, so the results are
    those of plain calls. `after_layer` is called whenever all have left a layer.
    """
    turns = [threading.Semaphore(0) for _ in passes]
    handed_back = threading.Semaphore(0)
    is_abandoned = threading.Event()
    unfinished = dict.fromkeys(range(len(passes)))
    own = threading.local()

    def wait_for_turn() -> None:
        turns[own.number].acquire()
        if is_abandoned.is_set():
            raise CancelledError

    def pause(*_: object) -> None:
        handed_back.release()
        wait_for_turn()

    def run(number: int) -> T:
        own.number = number
        try:
            wait_for_turn()
            if device.type == "cuda":  # each thread has a current GPU of its own
                torch.cuda.set_device(device)
            return passes[number]()
        finally:
            del unfinished[number]
            handed_back.release()

    with ExitStack() as hooks, ThreadPoolExecutor(max(1, len(passes))) as pool:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(pause))
        try:
            results = [pool.submit(run, number) for number in range(len(passes))]
            while unfinished:
                for number in list(unfinished):
                    turns[number].release()
                    handed_back.acquire()
                after_layer()
        finally:  # as on Ctrl-C, when the threads would otherwise wait for ever
            is_abandoned.set()
            for turn in turns:
                turn.release()
    return [each.result() for each in results]
