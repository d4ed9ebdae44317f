"""Whole logs in the manner of ms-swift, OpenRLHF, verl, NeMo and TRL, and those of our own workers."""

import io
import json
import math
from pathlib import Path

import pytest
from tqdm import tqdm

from truetune.cli.runs.log_summary import describe_log
from truetune.runs.event_log import EventLog
from truetune.signals.digest import Digest
from truetune.signals.log_files import LogReader, LogStream
from truetune.storage.location import locate

RELEASES = Path(__file__).parents[1] / "compatibility" / "releases"


def read(*lines):
    text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    return [event for batch in LogStream().batches(io.BytesIO(f"{text}\n".encode()), 1, final=True) for event in batch]


def digest_of(events, is_one_run=False):
    digest = Digest(is_one_run)
    for event in events:
        digest.add(event)
    return digest


def curves(events, is_one_run=False):
    return {name: series.points for name, series in digest_of(events, is_one_run).curves.items() if series.count}


def bar(screen, total, desc=None):
    return tqdm(total=total, desc=desc, file=screen, mininterval=0, miniters=1, ncols=120)


@pytest.mark.parametrize("key", ["global_step/max_steps", "iteration"])
@pytest.mark.parametrize("written", [json.dumps, repr, lambda line: f"[INFO:swift] {line}"])
def test_a_step_may_be_written_out_of_its_total(key, written):
    lines = [{"loss": 3.5, key: "1/90"}, {"loss": 2.5, key: "30/90"}, {"eval_loss": 2.75, key: "30/90"}]
    assert curves(read(*map(written, lines))) == {"loss": [(1, 3.5), (30, 2.5)], "val_loss": [(30, 2.75)]}


def test_a_closing_history_adds_only_what_the_lines_before_it_lack():
    lines = [{"loss": 3.12345679, "global_step": 5}, {"loss": 2.12345679, "global_step": 10}]
    history = [{"loss": 3.123456789, "step": 5}, {"loss": 2.123456789, "step": 10}, {"loss": 1.5, "step": 15}]
    assert curves(read(*lines, {"log_history": history})) == {"loss": [(5, 3.12345679), (10, 2.12345679), (15, 1.5)]}
    quoted = [{name: str(value) for name, value in entry.items()} for entry in history]
    assert [step for step, _ in curves(read(*lines, {"log_history": quoted}))["loss"]] == [5, 10, 15]
    of_another_run = [{"loss": 7.0, "step": 5}, {"loss": 6.0, "step": 10}]
    assert len(curves(read(*lines, {"log_history": of_another_run}))["loss"]) == 4


def test_what_two_ranks_both_write_counts_once():
    lines = [{"loss": 1.0, "grad_norm": 50.0 if step == 8 else 1.0, "global_step": step} for step in range(1, 9)]
    events = read(*(line for line in [*lines, {"eval_loss": 1.25, "global_step": 8}] for _ in range(2)))
    assert curves(events)["val_loss"] == [(8, 1.25)]
    assert [event.event_type for event in events].count("anomaly") == 1


def test_bars_of_epochs_steps_and_validation_as_openrlhf_draws_them():
    screen, losses = io.StringIO(), [3.5, 3.25, 3.0, 2.75, 2.5, 2.25]
    with bar(screen, 2, "Train epoch") as epochs:
        for epoch in range(2):
            with bar(screen, 3, f"Train step of epoch {epoch}") as steps:
                for loss in losses[3 * epoch : 3 * epoch + 3]:
                    steps.set_postfix({"gpt_loss": loss, "lr": 1e-5})
                    steps.update()
                with bar(screen, 2, f"Eval stage of global_step {3 * epoch + 3}") as batches:
                    for running_mean in (9.0, 4.0 - epoch):
                        batches.update()
                        batches.set_postfix({"eval gpt_loss": running_mean})
            epochs.update()
    assert curves(read(screen.getvalue())) == {"loss": list(enumerate(losses, 1)), "val_loss": [(3, 4), (6, 3)]}


def test_validations_in_bars_stay_apart():
    ends = [f"Epoch {at}\nValidation: 100%|#| 2/2 [00:01<00:00, 2.0it/s, val_loss={at}.5]" for at in (1, 2)]
    epochs = [f"Epoch: {25 * at}%|#| {at}/4 [00:01<00:00, 2.0it/s, val_loss={at}.5]" for at in (1, 2)]
    for lines in (ends, epochs):
        assert [value for _, value in curves(read(*lines))["val_loss"]] == [1.5, 2.5]


def test_an_epoch_out_of_its_total_is_not_the_count_of_the_bar_after_it():
    [event] = read("Epoch 0/4 ━━━━╺━━━ 7/20 0:00:03 • 0:00:05 2.00it/s loss: 1.5")
    assert (event.data["epoch"], event.data["step"], event.data["loss"]) == (0, 7, 1.5)


@pytest.mark.parametrize("burst", [1, 3, 100])
def test_lines_that_a_buffer_held_back_get_the_steps_at_which_they_were_printed(burst):
    screen, waiting = io.StringIO(), []
    with bar(screen, 35) as steps:
        for step in range(1, 36):
            steps.update()
            if step % 5 == 0:
                with tqdm.external_write_mode(file=screen):
                    waiting.append(f"{ {'loss': 1 / step, 'reward': step / 64, 'epoch': step / 35} }\n")
                    if len(waiting) == burst:
                        screen.writelines(waiting)
                        waiting.clear()
    closing = {"train_runtime": 9.0, "train_loss": 0.1, "reward": 0.75, "epoch": 1.0}
    assert curves(read(screen.getvalue() + "".join(waiting), closing)) == {
        "reward": [(step, step / 64) for step in range(5, 36, 5)],
        "loss": [(step, 1 / step) for step in range(5, 36, 5)],
    }


def test_openrlhf_has_one_reward_for_each_step_and_none_for_a_micro_batch():
    lines = []
    for step, reward in ((1, 0.25), (2, 0.5)):
        for epoch in (1, 2):
            lines += [
                f"Train epoch [{epoch}/2]: {50 * done}%|#| {done}/2 [00:01<00:01, 1.0it/s, act_loss=0.1, reward={done}]"
                for done in (1, 2)
            ]
        status = {"policy_loss": 0.01, "reward": reward, "return": 9.0, "group_reward_std": 0.1}
        lines.append(f"INFO 06-01 10:00:00 ppo_trainer.py:547] ✨ Global step {step}: {status}")
    figures = {"eval_sums_pass4": 0.875, "eval_sums_pass1": 0.625}
    lines.append(f"✨ Evaluation completed in 0:00:09, global_step 2, eval_metrics: {figures}")
    assert curves(read(*lines)) == {"reward": [(1, 0.25), (2, 0.5)], "val_reward": [(2, 0.625)]}


@pytest.mark.parametrize("number", ["{}", "np.float64({})"])
def test_verl_keeps_its_names_whole_and_its_mean_apart_from_its_best(number):
    figures = {f"timing_s/part-{at}": 1.0 for at in range(420)} | {
        "val-core/hub/SUMS-500/reward/best@4/mean": 0.875,
        "val-core/hub/SUMS-500/reward/mean@4": 0.5,
        "val-aux/hub/SUMS-500/reward/std@4": 0.125,
        "critic/rewards/mean": 0.1875,
        "critic/score/max": 1.0,
        "critic/score/mean": 0.25,
    }
    pairs = " - ".join(f"{name}:{number.format(value)}" for name, value in figures.items())
    [event] = read(f"(TaskRunner pid=7) step:20 - {pairs}")
    assert event.metrics == figures | {"reward": 0.25, "val_reward": 0.5}
    assert event.data["step"] == 20


def test_each_data_source_of_a_validation_has_its_own_curve():
    line = "step:5 - val-aux/sums/reward/mean@1:0.5 - val-core/sums/acc/mean@1:0.75 - val-core/maps/reward/mean@8:0.25"
    [event] = read(line)
    assert curves([event]) == {"val_reward/sums": [(5, 0.5)], "val_reward/maps": [(5, 0.25)]}
    assert event.event_type == "validation"


def test_a_validation_that_later_steps_show_again_counts_once():
    shown = {2: 2.5, 3: 2.5, 4: 2.5, 5: 2.25, 6: 2.25}
    lines = [
        f"Training epoch {step // 4}, iteration {step % 4}/3 | global_step: {step} | reduced_train_loss: 3.{step}"
        + (f" | val_loss: {shown[step]}" if step in shown else "")
        for step in range(7)
    ]
    found = curves(read(*lines))
    assert found["val_loss"] == [(2, 2.5), (5, 2.25)]
    assert [step for step, _ in found["loss"]] == list(range(7))


def test_a_validation_of_each_epoch_may_measure_the_same_again():
    lines = [f"epoch {epoch} step {10 * epoch} loss 0.{epoch} val_loss 0.40" for epoch in (1, 2, 3)]
    assert curves(read(*lines))["val_loss"] == [(10, 0.4), (20, 0.4), (30, 0.4)]


@pytest.mark.parametrize(
    ("lines", "rewards"),
    [
        ([{"objective/scores": at / 4, "objective/rlhf_reward": 9.0, "epoch": at / 9} for at in (1, 2)], [1, 2]),
        (["step: 1|act_loss: 0.2", "average reward score: 0.25", "step: 2|act_loss: 0.1", "Avg Reward: 0.5"], [1, 2]),
        (["reward: 1.0", {"loss": 0.0, "reward": 0.25, "step": 1}, "reward=0.0", "mean reward: 3.0"], [1]),
        (["step 1 reward 0.25 loss 0.5", {"step": 1, "loss": 0.5, "reward": 0.25}], [1]),
        (["step,train/reward,train/reward_std", "1,0.25,9", "3,0.75,9"], [1, 3]),
        ([{"loss": 0.5, "mean_reward": 0.25, "margin": 1.0, "step": 1}], []),
        ([{"loss": 0.5, "rewards/chosen": 0.25, "rewards/accuracies": 0.5, "step": 1}], []),
    ],
)
def test_only_a_step_s_mean_reward_is_on_the_curve(lines, rewards):
    assert curves(read(*lines)).get("reward", []) == [(step, step / 4) for step in rewards]


def test_the_summary_plots_rewards_apart_from_losses_and_names_the_greatest():
    events = read(*({"loss": 0.0, "reward": reward, "step": step} for step, reward in enumerate([1.0, 3.0, 2.0], 1)))
    lines = list(describe_log(digest_of(events)))
    assert lines[1] == "• reward: 3 points, from 1 at step 1 to 2 at step 3; greatest 3 at step 2"
    assert sum("└" in line for line in lines) == 2


def test_our_own_events_are_read_as_they_were_written(tmp_path):
    answers = [{"answer": "NaN", "reward": 0.5, "tags": [[]]}] * 1200
    log = EventLog(locate(str(tmp_path)), "worker-0")
    log.write("trainer", "training_step", step=1, loss=0.0, reward=0.5, token_accuracy=0.25)
    log.write("model", "inference", step=1, answers=answers)
    log.measured({"step": 1, "val_reward": 0.75, "val_rewards/short": 0.75}, is_validation=False)
    log.write("trainer", "training_step", step=2, loss=math.nan)
    log.close()
    (tmp_path / "worker-0.log").write_text("step 7 loss 9.5\n")
    events = list(LogReader().new_events(locate(str(tmp_path / name)) for name in ("worker-0.jsonl", "worker-0.log")))
    kinds = ["training_step", "inference", "train_sample", "training_step", "anomaly"]
    assert [event.event_type for event in events[:5]] == kinds
    assert events[1].data["answers"] == answers
    expected = {"reward": [(1, 0.5)], "train_sample_reward": [(1, 0.75)], "loss": [(1, 0)]}
    assert curves(events, is_one_run=True) == expected


def test_earlier_releases_events_get_today_s_names():
    paths = sorted(RELEASES.glob("**/worker-0.jsonl"))
    assert any("grpo" in path.parts for path in paths)
    for path in paths:
        written = [json.loads(line) for line in path.read_text().splitlines()]
        events = [event for event in LogReader().new_events([locate(str(path))]) if event.event_type != "anomaly"]
        assert [event.event_type for event in events] == [each["event_type"] for each in written]
        for event, data in zip(events, (each["data"] for each in written), strict=True):
            expected = {name.replace("accuracy", "token_accuracy"): value for name, value in data.items()}
            expected = {name.replace("reward_token_", "reward_"): value for name, value in expected.items()}
            if "val_reward" in expected:
                assert expected.pop("val_loss") == -expected["val_reward"]
            assert event.data == expected


def test_torch_s_notice_about_a_hostname_is_no_problem():
    prefix = "[W302 10:15:00.123456789 socket.cpp:207] [c10d] "
    events = read(f"{prefix}The hostname of the client socket cannot be retrieved. err=-3", f"{prefix}It timed out.")
    assert [event.event_type for event in events] == ["state_change", "warning"]
