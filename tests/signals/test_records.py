"""Logs that have a structure: logfmt, JSON, tables, and the exports of other tools."""

import io
import json
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from truetune import Interpreter
from truetune.signals import log_files
from truetune.signals.log_files import LogReader, LogStream
from truetune.tracking.curves import points_of


def read(text, name="a.log"):
    return [
        event for batch in LogStream(file_name=name).batches(io.BytesIO(text.encode()), 2e9, True) for event in batch
    ]


def curve(events, name="loss"):
    return [(event.data["step"], event.metrics[name]) for event in events if name in event.metrics]


def warnings(events):
    return [event.data.get("message") for event in events if event.event_type == "warning"]


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("step=7 train/loss=0.5 train/lr=0.01", {"loss": 0.5, "lr": 0.01}),
        ("Done step=7 train/loss=0.5 optim/lr=0.01", {"loss": 0.5, "lr": 0.01}),
        ("step 7 train/loss 0.5 train/lr 0.01", {"loss": 0.5, "lr": 0.01}),
        ("step=7, train/loss=0.5, train/lr=0.01", {"loss": 0.5, "lr": 0.01}),
        ("step=7,loss=0.5,lr=0.01", {"loss": 0.5, "lr": 0.01}),
        ("step=7 train.loss=0.5 grad-norm=2 pass@5=0.25", {"loss": 0.5, "grad_norm": 2, "pass@5": 0.25}),
        (r'msg="said \"loss=9\" at step 3" step=7 loss="0.5" host=gpu-12 path=/a/b.pt?x=1', {"loss": 0.5}),
        (
            "step=7/90 loss=0.5 acc=80.5% dt=1.5s tokens=2k",
            {"loss": 0.5, "accuracy": 0.805, "time_ms": 1500, "tokens": 2000},
        ),
        ("step=007 loss=0.5 note= ok=true", {"loss": 0.5}),
        ('level=info msg="step 7: loss 0.5"', {"loss": 0.5}),
        ('{"level": "info", "message": "step 7: loss 0.5"}', {"loss": 0.5}),
        ('{"current_steps": 7, "total_steps": 9, "loss": 0.5, "eval_loss": null}', {"loss": 0.5}),
        ('{"_step": 1, "train/global_step": 7, "_runtime": 3, "train/loss": 0.5}', {"loss": 0.5, "_runtime": 3}),
        ("step 7 | Loss on the test set: 0.5", {"test_loss": 0.5}),
        ('{"step": 7, "tag": "eval/loss", "value": 0.5}', {"val_loss": 0.5}),
        ("step=7 time=0.5 acc=0.25", {"time": 0.5, "accuracy": 0.25}),
        ("type=eval step=7 loss=0.5", {"val_loss": 0.5}),
        ("split=test step=7 loss=0.5", {"test_loss": 0.5}),
        ("step=7 test/loss=0.5 val/loss=0.25", {"test_loss": 0.5, "val_loss": 0.25}),
        ("{'step': 7, 'eval_test_loss': 0.5}", {"test_loss": 0.5}),
        ("step 7 | Test Loss: 0.5 Acc: 50%", {"test_loss": 0.5, "test_accuracy": 0.5}),
        ("step 7: loss 0.5 on the test set", {"test_loss": 0.5}),
        ("step 7: loss 0.25 (val), loss 0.5 (test)", {"val_loss": 0.25, "test_loss": 0.5}),
        ("Evaluating on test set at step 7: eval_loss=0.5", {"test_loss": 0.5}),
        (" validation loss at iteration 7 on test set | lm loss value: 5.0E-01 |", {"test_loss": 0.5}),
        (" validation loss at iteration 7 on validation set | lm loss value: 5.0E-01 |", {"val_loss": 0.5}),
    ],
)
def test_a_lines_metrics(line, metrics):
    event = Interpreter().interpret(line)
    assert (event.data["step"], event.metrics) == (7, metrics)


@pytest.mark.parametrize(
    "time",
    ["ts=2025-05-06T07:08:09Z", 'time="2025-05-06 09:08:09+02:00"', "ts=1746515289", "@timestamp=1746515289000"],
)
def test_a_records_time_is_the_events_and_the_next_lines(time):
    events = read(f"{time} step=1 loss=2\nstep 2 loss 1")
    moment = datetime(2025, 5, 6, 7, 8, 9, tzinfo=UTC).timestamp()
    assert [(each.timestamp, each.metrics) for each in events] == [(moment, {"loss": 2}), (moment, {"loss": 1})]


@pytest.mark.parametrize(
    ("line", "epoch"),
    [
        ("Layout: dp=2, tp=2, ep=8", None),
        ("pp=1 dp=2 ep=8", None),
        ("{'ep': 8, 'tp': 2}", None),
        ("ep_size=8 ep_degree=8", None),
        ("Using EP=8", None),
        ("Building a mesh with ['dp', 'ep'], [2, 4]", None),
        ("step 1: rebalancing ep=8", None),
        ("ep 3 step 1", 3),
        ("Expert parallel (ep): 8", None),
        ("step=1 loss=3 tp=2 ep=8", None),
        ("ep=8 epoch=3 loss=3", 3),
        ("ep 3 loss 2.5", 3),
        ("ep=3 loss=2.5 dp=8", 3),
        ("ep 3/10", 3),
    ],
)
def test_ep_is_an_epoch_only_where_it_counts_training(line, epoch):
    assert read(f"{line}\nstep 2 loss 2")[-1].data.get("epoch") == epoch


@pytest.mark.parametrize(
    ("line", "event_type"),
    [
        ("W0506 07:08:09.500000 77 torch/run.py:7] An error occurred, so it is retried", "warning"),
        ("[rank1]:[W506 07:08:09.123456789 Group.cpp:12] error: retrying", "warning"),
        ("[W socket.cpp:46] An error occurred", "warning"),
        ("2025-05-06 07:08:09.5: W tensorflow/a.cc:6] dlerror: an error occurred", "warning"),
        ("E0506 07:08:09.500000 77 api.py:8] A warning was ignored", "error"),
        ("I0506 07:08:09.500000 77 api.py:8] No error occurred", "state_change"),
        ("INFO: fatal errors are retried", "state_change"),
        ("(Engine) INFO 05-06 The warning is off", "state_change"),
        ('level=warn msg="error in reading"', "warning"),
        ('level=info msg="error in reading"', "state_change"),
        ('{"severity": "ERROR", "message": "warning"}', "error"),
        ("a.py:3: FutureWarning: this will raise a ValueError: soon", "warning"),
        ("RuntimeError: a warning was raised", "error"),
        ("An error occurred", "error"),
        ("WARNING: lower the batch size to avoid OOM errors", "warning"),
        ('level=warn msg="NaN detected in loss"', "anomaly"),
    ],
)
def test_a_stated_level_wins_over_the_messages_words(line, event_type):
    assert [event.event_type for event in read(line)] == [event_type]


def test_a_heading_names_the_split_of_the_lines_indented_under_it():
    events = read(
        "step 4 loss 3\nValidation:\n  loss: 2.5\n***** test metrics *****\n  epoch = 1.0\n  eval_loss = 2.75\n"
        "Resuming\n  loss: 2"
    )
    found = [curve(events, name) for name in ("loss", "val_loss", "test_loss")]
    assert found == [[(4, 3), (5, 2)], [(4, 2.5)], [(4, 2.75)]]


def test_glog_gives_its_time_and_no_metric():
    [event] = read("I20250506 07:08:09.500000 77 train.py:7] step 3 loss 2")
    assert (event.timestamp, event.metrics) == (datetime(2025, 5, 6, 7, 8, 9, 500000).timestamp(), {"loss": 2})


def state(count):
    history = [{"epoch": n / count, "loss": 9 - n / 4096, "step": 5 * n} for n in range(1, count + 1)]
    history[1]["grad_norm"] = float("nan")
    history += [{"eval_loss": 3.0, "step": 5 * count}, {"train_loss": 8.0, "train_runtime": 2.0, "step": 5 * count}]
    callbacks = {"TrainerControl": {"args": {"should_log": False, "loss": 1}}}
    return {"best_metric": 3.0, "global_step": 5 * count, "log_history": history, "stateful_callbacks": callbacks}


@pytest.mark.parametrize("indent", [None, 0, 2, "\t"])
def test_a_trainers_state_gives_its_history_and_nothing_else(indent, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_LINE", 1000)
    monkeypatch.setattr(log_files, "READ_BYTES", 500)
    events = read("\ufeff" + json.dumps(state(1100), indent=indent).replace("\n", "\r\n"))
    assert curve(events) == [(5 * n, 9 - n / 4096) for n in range(1, 1101)]
    assert (curve(events, "val_loss"), curve(events, "train_loss")) == ([(5500, 3)], [(5500, 8)])
    assert [each.data["step"] for each in events if each.event_type == "anomaly"] == [10]
    assert len(events) == 1103


@pytest.mark.parametrize("indent", [None, 2])
def test_a_history_that_is_cut_short_gives_a_warning_and_no_curve(indent):
    [event] = read(json.dumps(state(5), indent=indent)[:-200])
    assert "cut short" in event.data["message"]


@pytest.mark.parametrize(
    ("text", "points"),
    [
        ('step 1 loss 3\n{\n  "loss": 2,\n  "step": 4\n}\nstep 5 loss 1', [(1, 3), (4, 2), (5, 1)]),
        ("{\nstep 1 loss 3\n[\n[2/9] loss 2", [(1, 3), (2, 2)]),
        ('[{"step": 2, "loss": 3},\n{"step": 4, "loss": 2}]', [(2, 3), (4, 2)]),
        ('{"loss": [3.0, 2.0], "val_loss": [4.0, 3.0]}', [(1, 3), (2, 2)]),
        ('{"step": 1, "loss_step": 3}\n{"step": 1, "loss_epoch": 9}\n{"step": 2, "loss_step": 2}', [(1, 3), (2, 2)]),
        ("step,train_loss,val_loss\n1,3,9\n2,2,\n3,1,8\n4,0.5", [(1, 3), (2, 2), (3, 1), (4, 0.5)]),
        ("time,step,loss\n2025-05-06 07:08:09,4,3\nAt step 5, 2, loss 1", [(4, 3), (5, 1)]),
        ("07:08:09 INFO step,loss\n07:08:10 INFO 4,3", [(4, 3)]),
        ("\tloss\tstep\n0\t3\t4\n1\t\t5\n2\t2\t6", [(4, 3), (6, 2)]),
        ("step;loss\n1.000;2,500\n2000;1,5e-1", [(1000, 2.5), (2000, 0.15)]),
        ('step,loss\n"1,000","2,5"', [(1000, 2.5)]),
        ("| Step | Loss |\n|---|---|\n| 4 | 3 |", [(4, 3)]),
        ("step,metric,value\n4,loss,3\n4,val_loss,9", [(4, 3)]),
        ("Step,Val - Loss\n4,3", []),
        ('step,loss\n4,"tensor(3., device=0)"\nTotal,3', [(4, 3)]),
        ("step 1 loss 3\nTesting: 100%|█| 9/9 [00:01<00:00, 9it/s, loss=0.5]", [(1, 3)]),
        ("step 1 loss 3\nTest: [7/9] Loss 0.5", [(1, 3)]),
        ("step loss lr\n4 3 0.1", [(4, 3)]),
    ],
)
def test_a_structured_curve(text, points):
    events = read(text)
    assert (curve(events), warnings(events)) == (points, [])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('step,loss\n1,"2,500"\n2,"1,500"', '"2,500" in column "loss"'),
        ("step,loss\n1,2,5", "doesn't fit"),
        ("step,loss,loss\n1,,5", "Several columns"),
    ],
)
def test_a_doubtful_cell_gives_a_warning_and_no_point(text, said):
    events = read(text)
    assert (curve(events), [said in each for each in warnings(events)]) == ([], [True])


def chart(axis, names, rows):
    header = [axis, *(name + end for name in names for end in ("", "__MIN", "__MAX"))]
    lines = [header, *([x, *(cell for cell in cells for _ in range(3))] for x, *cells in rows)]
    return "\n".join(",".join(f'"{cell}"' for cell in line) for line in lines)


@pytest.mark.parametrize(
    "save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n").replace(",", ";").replace('"', "")]
)
@pytest.mark.parametrize("run", ["calm-sea-7", "test - eval lr=1e-4", "Group: error 2"])
def test_a_chart_from_wandb(run, save):
    names = [f"{run} - {name}" for name in ("_step", "train/loss", "eval/loss")]
    events = read(save(chart("train/global_step", names, [(10, 0, 3, ""), (20, 1, 2, 2.5), (30, "", "", "")])))
    assert [(each.data["step"], each.metrics) for each in events if each.metrics] == [
        (10, {"loss": 3}),
        (20, {"loss": 2, "val_loss": 2.5}),
    ]
    assert not warnings(events)


def test_several_runs_in_a_chart_stay_apart():
    events = read(chart("Step", ["a-1 - train/loss", "b-2 - train/loss"], [(0, 3, ""), (1, 2, 5)]))
    assert {key: value for key, (value, _) in points_of(events, {}).items()} == {
        ("a-1/loss", 0): 3,
        ("a-1/loss", 1): 2,
        ("b-2/loss", 1): 5,
    }
    assert ["2 runs" in each for each in warnings(events)] == [True]


def test_a_history_from_wandb():
    events = read(
        ",train/train_loss,_step,_runtime,_timestamp,train/loss,train/global_step,eval/loss\n"
        "0,,0,1.5,1746515289.5,3,10,\n1,,1,2.5,1746515290.5,2,20,\n2,,2,3,1746515291,,20,2.5\n3,2.4,3,4,1746515292,,20,"
    )
    assert (curve(events), curve(events, "val_loss")) == ([(10, 3), (20, 2)], [(20, 2.5)])
    assert events[1].timestamp == 1746515289.5


def test_lightnings_metrics():
    events = read(
        "epoch,lr-AdamW,step,test_loss,train_loss_epoch,train_loss_step,val_loss_epoch,val_loss_step\n"
        ",0.1,4,,,,,\n0,,4,,,3,,\n,,90,,,,,7\n0,,4,,,,2.5,\n0,,4,,3.5,,,\n1,,9,,,2,,\n1,,9,,2.4,,,\n2,,10,1.5,,,,"
    )
    found = [curve(events, name) for name in ("loss", "val_loss", "test_loss")]
    assert found == [[(4, 3), (9, 2)], [(4, 2.5)], [(10, 1.5)]]


@pytest.mark.parametrize(
    "text",
    ["Wall time,Step,Value\n1746515289.5,10,3\n1746515290,20,2", "[[1746515289.5, 10, 3], [1746515290, 20, 2]]"],
)
@pytest.mark.parametrize(
    ("file_name", "metric"),
    [
        ("run-eval_v1.2-tag-train_loss.csv", "loss"),
        ("run-.-tag-Loss_train (1).json", "loss"),
        ("run-a-tag-eval_loss.csv", "val_loss"),
        ("run-a_validation-tag-epoch_loss.csv", "val_loss"),
        ("run_a,tag_train_learning_rate.csv", "lr"),
        ("train_loss.csv", "loss"),
        ("May06_host.csv", "value"),
        ("", "value"),
    ],
)
def test_a_scalar_from_tensorboard_is_named_by_its_file(text, file_name, metric):
    events = read(text, file_name)
    assert [(each.timestamp, each.data["step"], each.metrics) for each in events if each.metrics] == [
        (1746515289.5, 10, {metric: 3}),
        (1746515290, 20, {metric: 2}),
    ]
    assert len(warnings(events)) == (metric == "value")


@pytest.mark.skipif("TRUETUNE_TEST_DATA" not in os.environ, reason="needs TRUETUNE_TEST_DATA")
def test_the_awkward_logs_give_their_readings():
    folder = Path(os.environ["TRUETUNE_TEST_DATA"], "awkward")
    logs = {
        path.name: list(LogReader().new_events([path]))
        for pattern in ("*.log", "trainer_*", "*logging.jsonl")
        for path in folder.glob(pattern)
    }
    assert {name: (curve(events), curve(events, "val_loss")) for name, events in logs.items()} == {
        "trainer_state.json": ([(10, 2.5), (20, 2), (30, 1.5), (40, 1)], [(20, 2.2)]),
        "trainer_log.jsonl": ([(10, 2.5), (20, 2)], [(20, 2.2)]),
        "mesh-and-glog.log": ([(1, 3.5), (2, 3.25)], []),
        "test-after-val.log": ([(100, 2.1)], [(100, 2.3)]),
        "slash-keys.log": ([(5, 1.75), (6, 1.5)], []),
        "swift-logging.jsonl": ([(1, 2.41), (20, 1.62), (40, 1.18), (60, 1.03)], [(40, 1.27)]),
        "openrlhf-sft.log": (list(enumerate([2.84, 2.51, 2.2, 1.93, 1.71, 1.6], 1)), [(6, 1.77)]),
        "nemo.log": (list(enumerate([3.412, 3.07, 2.816, 2.59, 2.447, 2.301])), [(3, 2.903)]),
        "verl-grpo.log": ([], []),
    }
    assert curve(logs["verl-grpo.log"], "val_reward") == [(0, 0.21), (3, 0.37)]
    one_line = read(json.dumps(json.loads((folder / "trainer_state.json").read_text())))
    assert [each.data for each in one_line] == [each.data for each in logs["trainer_state.json"]]
    mesh, keys = logs["mesh-and-glog.log"], logs["slash-keys.log"]
    assert [each.event_type for each in mesh if each.event_type in ("warning", "error")] == ["warning"]
    assert not any("epoch" in each.data for each in mesh)
    start = datetime(2026, 3, 2, 10, 15, tzinfo=UTC).timestamp()
    assert [(each.timestamp - start, each.metrics.keys(), each.data["lr"]) for each in keys] == [
        (seconds, {"loss", "lr"}, 0.0003) for seconds in (0, 30)
    ]
