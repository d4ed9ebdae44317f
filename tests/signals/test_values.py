"""Signals that aren't text."""

import gc
import json
import weakref

import numpy as np
import pytest
import torch
from google.protobuf.descriptor_pb2 import DescriptorProto

from truetune import Interpreter
from truetune.signals.parsing import values


def interpret(signal):
    event = Interpreter().interpret(signal)
    assert json.loads(event.to_json())["event_type"] == event.event_type
    return event


def test_a_dict_says_what_it_is_and_the_rest_is_data():
    event = interpret({"time": "2024-03-01T00:00:00Z", "source": "mine", "type": "inference", "text": "a", "n": [1]})
    assert (event.timestamp, event.component, event.event_type, event.data) == (
        1709251200,
        "mine",
        "inference",
        {"text": "a", "n": [1]},
    )
    event = interpret({"timestamp": 5, "iter": np.int64(3), "train_loss": torch.tensor(0.5, requires_grad=True)})
    assert (event.timestamp, event.component, event.event_type, event.data) == (
        5,
        "trainer",
        "training_step",
        {"step": 3, "loss": 0.5},
    )


def test_a_logs_own_type_of_event_keeps_its_metrics():
    event = interpret({"type": "train", "step": 1, "time": 0.5, "train_loss": 2.0, "note": "\ud83d"})
    assert (event.event_type, event.metrics, event.timestamp > 1e9) == ("train", {"time": 0.5, "loss": 2}, True)


def test_a_list():
    assert interpret([1, 2.5, np.float32(5.5)]).data == {"length": 3, "mean": 3, "min": 1, "max": 5.5}
    assert [interpret(each).data for each in ([], ["a", 1])] == [{"length": 0}, {"length": 2}]


@pytest.mark.parametrize("make", [torch.tensor, np.array, lambda rows: torch.tensor(rows).bfloat16().requires_grad_()])
def test_a_tensor_is_described_and_let_go(make, monkeypatch):
    monkeypatch.setattr(values, "CHUNK", 2)
    reader, tensor = Interpreter(), make([[1, 2, float("nan")], [4, 9, 0.5]])
    alone, inside = reader.interpret(tensor), reader.interpret({"weights": tensor})
    finite = np.array([1, 2, 4, 9, 0.5])
    figures = {"mean": finite.mean(), "std": finite.std(), "min": 0.5, "max": 9, "has_nan": True, "has_inf": False}
    assert {name: alone.data[name] for name in figures} == pytest.approx(figures)
    assert (alone.event_type, alone.data["shape"], inside.data["weights"]) == ("tensor_signal", [2, 3], alone.data)
    reference = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("tensor", [torch.empty(0, 3), torch.empty(2, device="meta"), np.array(["a"])])
def test_a_tensor_with_no_numbers(tensor):
    assert (interpret(tensor).data["shape"], interpret(tensor).data["mean"]) == (list(tensor.shape), None)


def test_a_protobuf_message():
    event = interpret(DescriptorProto(name="a", field=[{"name": "b", "number": 2}]))
    assert (event.event_type, event.data) == ("protobuf_signal", {"name": "a", "field": [{"name": "b", "number": 2}]})


class Hostile:
    def __str__(self):
        raise RuntimeError

    def __getattr__(self, name):
        raise RuntimeError


def test_anything_else_is_its_text():
    (loop := {}).update(a=loop, b=loop)
    assert interpret(loop).data.keys() >= {"a", "b"}
    texts = [interpret(each).data["raw_message"] for each in (None, 4.5, b"\xff", "", Hostile())]
    assert texts == ["None", "4.5", "\ufffd", "", "<Hostile>"]
