"""The whole story of a sweep: check every trial, train them in rounds, and publish the winner."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from truetune.job.grid import TRIALS, Trial, blaming
from truetune.job.schema import Cluster
from truetune.launch.cluster.connect import ray_cluster
from truetune.launch.run import run_job
from truetune.launch.sweep_context import Sweep, trial_inputs
from truetune.preflight.comparability import require_comparable
from truetune.preflight.earlier_trials import place_trials
from truetune.preflight.memo import Memo
from truetune.runs import sweeps
from truetune.runs.failure import translate_errors
from truetune.runs.folder import RunFolder, read_json
from truetune.runs.ranking import Ranking
from truetune.runs.sweeps import FINISHED, WAITING, Standing
from truetune.session.display import Display
from truetune.session.driver import with_store
from truetune.session.milestones import record_tracking
from truetune.tracking.sweep_run import publish_sweep
from truetune.tracking.sync import tracked


def run_sweep(
    grid: Sequence[Trial], name: str, job_path: Path, halving: bool, publishes_all: bool, display: Display
) -> dict[str, Any]:
    """Runs a sweep to its end, resuming whatever an earlier command began. Returns the content of sweep.json.

    With `halving`, the worse half of the settings is stopped after each round. With `publishes_all`, every finished
    trial's model is merged and logged, and not only the winner's.
    """
    folder = RunFolder(sweeps.folder_of(grid[0]).path.parent.parent)
    job, uri = with_store(grid[0].job)
    folder.path.check_writable("output")
    memo = Memo()
    inputs_of = partial(trial_inputs, job_path=job_path, memo=memo)
    placed, earlier = place_trials(grid, inputs_of)
    trials = [*placed, *earlier]
    require_comparable(trials, inputs_of)
    sweep = Sweep(trials, job_path, folder, {"id": sweeps.sweep_id(folder.path), "name": name}, display, memo)
    with folder.lock(keep_if=TRIALS), translate_errors(folder):
        last_winner = sweeps.last_winner(folder.path, trials)  # it stays the winner until this command has ranked all
        ranking = Ranking.of(trials, last_winner)
        try:
            standings = _train_in_rounds(sweep, ranking, last_winner, halving)
        except KeyboardInterrupt:
            if (folder.path / TRIALS).exists():
                publish_sweep(sweep.entry, None, uri, job.mlflow.experiment, display.warn)
            raise
        finished = {number: each for number, each in standings.items() if each.state == FINISHED}
        best_first = ranking.finished_trials(standings)
        result = _write(sweep, ranking, standings, next(iter(best_first), None))
        _publish(sweep, best_first if publishes_all else best_first[:1], finished, uri)
        publish_sweep(sweep.entry, result, uri, job.mlflow.experiment, display.warn)
    return result


def _write(sweep: Sweep, ranking: Ranking, standings: dict[int, Standing], winner: int | None) -> dict[str, Any]:
    """Writes sweep.json, and returns its content."""
    of_settings = ranking.report(standings)
    return sweeps.write_sweep(sweep.folder.path, sweep.entry["id"], sweep.trials, standings, winner, of_settings)


def _train_in_rounds(sweep: Sweep, ranking: Ranking, last_winner: int | None, halving: bool) -> dict[int, Standing]:
    """Trains the trials round by round, and returns each trial's final standing by its number.

    A setting is a group of trials that differ only in their seed. A round waits for all of its trials before any
    setting is dropped, so that timing can't change the winner.
    """
    trials = sweep.trials
    standings = {number: sweeps.standing(trial) for number, trial in enumerate(trials) if trial.is_earlier}
    with ExitStack() as stack:

        @cache
        def start_ray() -> int:
            """Starts Ray on first use, since a finished sweep needs none. Returns how many trials fit at once."""
            largest = max((trials[number].job.cluster for number in sweep.grid), key=_cpus)
            stack.enter_context(ray_cluster(largest, meanwhile=sweep.inputs(0).model_info))
            return _check_on_ray(sweep)

        def play(settings: list[int], share: float) -> dict[int, Standing]:
            """Trains every seed of the settings to a share of its steps, and returns the settings' standings."""
            numbers = ranking.in_grid(settings)
            standings.update({number: sweeps.standing(trials[number], share) for number in numbers})
            for waiting in sweep.waves([number for number in numbers if standings[number].state == WAITING]):
                at_once = min(start_ray(), len(waiting))
                from truetune.launch.trials import Round  # it imports Ray

                _write(sweep, ranking, standings, last_winner)
                until = f" to {share:.0%} of their steps" if halving else ""
                sweep.display.say(f"Training {len(waiting)} of {len(sweep.grid)} trials{until}, {at_once} at a time.")
                standings.update(Round(sweep, waiting, share, at_once).run())
            return {setting: ranking.standing(setting, standings) for setting in settings}

        alive = asked_for = [setting for setting in range(len(ranking.settings)) if ranking.in_grid([setting])]
        for share in sweeps.shares(len(alive), halving):
            alive = sweeps.survivors(play(alive, share), share, ranking.criterion)
        ended = {number: sweeps.standing(trial) for number, trial in enumerate(trials)}
        standings.update({number: each for number, each in ended.items() if each.state != WAITING})
        # If the best setting isn't finished, as when those of the last round diverged, train it to the end.
        while order := [setting for setting in ranking.best_first(standings) if setting in asked_for]:
            if ranking.standing(order[0], standings).state == FINISHED:
                break
            play(order[:1], 1)
    return standings


def _cpus(cluster: Cluster) -> int:
    return cluster.fewest_workers * cluster.cpus_per_worker


def _check_on_ray(sweep: Sweep) -> int:
    """Makes the checks that need the tokens, for every trial. Returns how many trials can train at once."""
    from truetune.launch.cluster import capacity
    from truetune.launch.prepare import check_on_ray

    numbers = sweep.grid
    at_once = len(numbers)
    has_room: set[str] = set()  # the `cluster` sections that the cluster is known to have room for
    for number in numbers:
        inputs = sweep.inputs(number)
        with blaming(sweep.trials[number]):
            if (needs := repr(inputs.job.cluster)) not in has_room:
                capacity.wait_for_room(inputs.job.cluster, sweep.display)
                has_room.add(needs)
            planned, _ = check_on_ray(inputs, sweep.display, len(numbers))
        cluster = planned.job.cluster
        at_once = min(at_once, capacity.useful_workers(cluster) // cluster.most_workers)
    return max(1, at_once)


def _publish(sweep: Sweep, chosen: list[int], finished: dict[int, Standing], uri: str) -> None:
    """Merges, logs and registers the chosen trials' models. Sends MLflow any other finished trial that it lacks.

    `chosen` has the best trial first. That one is published last, so that it becomes the newest registered version.
    """
    for number in finished.keys() - chosen:
        folder = sweeps.folder_of(sweep.trials[number])
        if not read_json(folder.summary)["mlflow_run_id"]:
            with folder.lock():
                record_tracking(sweep.inputs(number))
                with tracked(folder, uri, sweep.display.warn):
                    pass  # leaving the block sends the run
    for number in reversed(chosen):
        sweep.display.say(f"{sweep.trials[number].label}: merging and logging its model.")
        run_job(sweep.trials[number].job, sweep.job_path, sweep.display.warnings_only(), sweep.memo)
