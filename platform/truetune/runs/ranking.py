"""Ranks a sweep's settings. A setting is all the trials that differ only in their seed, and scores their mean."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetune.job.grid import SEED, Trial
from truetune.runs.sweeps import FINISHED, STOPPED, WAITING, Standing, by_promise, ranked
from truetune.train.selection import Criterion

Standings = dict[int, Standing]  # by the trials' numbers


@dataclass(frozen=True)
class Ranking:
    """A sweep's trials, grouped into settings. A setting's number is its index in `settings`."""

    trials: Sequence[Trial]
    settings: list[list[int]]  # the numbers of each setting's trials
    seeds_needed: int  # a setting with fewer is ranked behind those that have so many
    criterion: Criterion

    @staticmethod
    def of(trials: Sequence[Trial], last_winner: int | None) -> "Ranking":
        """Groups the trials into settings.

        A setting needs as many seeds as the grid tries; or, if the grid tries just one, as many as the last winner had.
        """
        groups: dict[str, list[int]] = {}
        for number, trial in enumerate(trials):
            groups.setdefault(trial.setting, []).append(number)
        needed = len({trial.job.train.seed for trial in trials if not trial.is_earlier})
        if max(sum(not trials[number].is_earlier for number in group) for group in groups.values()) == 1:
            needed = 1 if last_winner is None else len(groups[trials[last_winner].setting])
        return Ranking(trials, list(groups.values()), needed, Criterion.of(trials[0].job))

    def in_grid(self, settings: Sequence[int]) -> list[int]:
        """Returns those trials of the settings that this command asks for."""
        return sorted(n for setting in settings for n in self.settings[setting] if not self.trials[n].is_earlier)

    def standing(self, setting: int, standings: Standings) -> Standing:
        """Returns a setting's standing. Its share is that of the seed that has come furthest."""
        own = self._own(setting, standings)
        scored = [each for each in own.values() if each.score is not None]
        lacking = max(self.seeds_needed, len(own)) - len(scored)
        if not scored:
            return Standing(next(iter(own.values())).state, lacking=lacking)
        state = STOPPED if any(each.state == STOPPED for each in scored) else FINISHED
        share = max(each.share for each in scored)
        return Standing(state, statistics.fmean(_scores(own).values()), share=share, lacking=lacking)

    def best_first(self, standings: Standings) -> Standings:
        """Returns the standing of each setting that has a score."""
        found = {setting: self.standing(setting, standings) for setting in range(len(self.settings))}
        return {setting: found[setting] for setting in by_promise(found, self.criterion)}

    def finished_trials(self, standings: Standings) -> list[int]:
        """Returns the finished trials, by their settings' ranks and then their own scores. The first is the winner."""
        by_setting = (ranked(self._own(setting, standings), self.criterion) for setting in self.best_first(standings))
        return [number for numbers in by_setting for number in numbers if standings[number].state == FINISHED]

    def report(self, standings: Standings) -> dict[str, Any]:
        """Returns what sweep.json says of the settings."""
        order = list(self.best_first(standings))
        order += [setting for setting in range(len(self.settings)) if setting not in order]
        entries = [self._entry(setting, standings) for setting in order]
        return {"seeds_needed": self.seeds_needed, "settings": entries, "lead": _lead(entries)}

    def _own(self, setting: int, standings: Standings) -> Standings:
        return {number: standings.get(number, Standing(WAITING)) for number in self.settings[setting]}

    def _entry(self, setting: int, standings: Standings) -> dict[str, Any]:
        own, whole = self._own(setting, standings), self.standing(setting, standings)
        scores, overrides = _scores(own), self.trials[min(own)].overrides
        return {
            "overrides": {key: value for key, value in overrides.items() if key != SEED},
            "trials": list(dict.fromkeys([*by_promise(own, self.criterion), *own])),
            "seeds": sorted(self.trials[number].job.train.seed for number in scores),
            "lacking": whole.lacking,
            "state": whole.state,
            "mean": whole.score,
            "spread": statistics.stdev(scores.values()) if len(scores) > 1 else None,
        }


def _scores(seeds: Standings) -> dict[int, float]:
    """Returns the scores that make a setting's mean. Where some seeds are stopped, the finished ones don't compare."""
    stopped = {number: each for number, each in seeds.items() if each.state == STOPPED}
    return {number: each.score for number, each in (stopped or seeds).items() if each.score is not None}


def _lead(entries: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Compares the first two settings, if both have finished all their seeds, and have several."""
    pair = [each for each in entries[:2] if each["state"] == FINISHED and not each["lacking"]]
    if len(pair) < 2 or any(each["spread"] is None for each in pair):
        return None
    lead, spread = abs(pair[0]["mean"] - pair[1]["mean"]), max(each["spread"] for each in pair)
    return {"by": lead, "spread": spread, "is_more_than_spread": lead > spread}


def has_seeds(sweep: dict[str, Any]) -> bool:
    """Returns whether any setting in sweep.json has several trials."""
    return any(len(setting["trials"]) > 1 for setting in sweep["settings"])


def describe_lead(sweep: dict[str, Any]) -> str:
    """Returns in words how sure the winner is, given the content of a sweep.json that has one."""
    winner, lead = sweep["settings"][0], sweep["lead"]
    mean = f"{sweep['best_by']} {winner['mean']:.4f}"
    if winner["spread"] is None:
        return f"The best setting has {mean} from one seed, so its spread is unknown."
    figures = f"a mean {mean} over {len(winner['seeds'])} seeds"
    if len(sweep["settings"]) == 1:
        return f"The one setting has {figures}, with a spread of {winner['spread']:.4f}."
    if not lead:
        return (
            f"The best setting has {figures}. A lead is measured only between settings that finished all their seeds."
        )
    opening = f"The best setting has {figures}. Its lead of {lead['by']:.4f} over the next is"
    if lead["is_more_than_spread"]:
        return f"{opening} more than the spread between seeds, {lead['spread']:.4f}."
    return f"{opening} within the spread between seeds, {lead['spread']:.4f}, so other seeds may reverse it."
