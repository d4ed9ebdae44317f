"""A worker's part of `--from`: takes another run's steps into its own run, from checkpoint to checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from truetune.evaluation.journal import folder_name
from truetune.preflight.reuse import Hop, Reuse
from truetune.runs.checkpoints.visits import read_visits, write_visits
from truetune.runs.environment import Environment, changes
from truetune.runs.folder import REUSED_LOG, RunFolder
from truetune.runs.logged_steps import logged_steps
from truetune.runs.record import read_record, write_record
from truetune.runs.results.row_losses import read_row_losses
from truetune.runs.results.summary import Metrics
from truetune.storage.location import Location, copy_tree
from truetune.train.loop import Loop, Report
from truetune.train.state import load_state


def in_this_environment(reuse: Reuse, setup_key: str, environment: Environment) -> Reuse:
    """Returns the reuse, without its hops if the workers' `setup_key` isn't that of the other run's checkpoints."""
    if not reuse.hops or reuse.setup_key == setup_key:
        return reuse
    changed = "; ".join(changes(read_record(reuse.source.folder).environment, environment))
    others = "Truetune's code has changed, the workers aren't alike, or other rows make it train other stop tokens"
    return replace(reuse, hops=(), why_no_more=changed or others)


@dataclass(frozen=True)
class Reuser:
    """Brings a loop to the last hop, with the history, logs and checkpoints that training would have left."""

    reuse: Reuse
    loop: Loop
    folder: RunFolder
    logs: Location  # this attempt's
    save: Callable[[], None]  # writes a checkpoint of the loop's state

    def run(self) -> None:
        """Every worker calls it. Each hop ends in a checkpoint, so a run that is killed meanwhile can resume."""
        loop, source, leads = self.loop, self.reuse.source.folder, self.loop.trainer.group.leads
        logged = logged_steps(source) if leads else {}
        if leads:
            record = read_record(self.folder)
            runs = {str(source.path), *(record.reused_from or ()), *(read_record(source).reused_from or ())}
            write_record(self.folder, record, reused_from=sorted(runs))
        if leads and self.reuse.takes_scores:
            copy_tree(source.scores, self.folder.scores, "v*/*/*.json")
        self._catch_up()
        for hop in self.reuse.hops:
            if hop.step <= loop.state.step or loop.stops_early:
                continue
            if leads:
                lines = (logged[step].lines for step in range(loop.state.step + 1, hop.step + 1) if step in logged)
                (self.logs / f"{REUSED_LOG}-{hop.step:06d}.jsonl").write_atomically(b"".join(lines))
                write_visits(self.folder, read_visits(source, loop.state.step + 1, hop.step))
                for done in range(loop.state.step, hop.step):
                    if (stored := source.rollouts / folder_name("train", done)).exists():
                        copy_tree(stored, self.folder.rollouts / stored.name)
            self._go_to(hop)
            self._catch_up()
            self.save()

    def _go_to(self, hop: Hop) -> None:
        """Loads a checkpoint's weights, and takes over the history before its step."""
        loop, state = self.loop, self.loop.state
        theirs = load_state(loop.trainer, self.reuse.source.path(hop.step))
        for point in self.reuse.history:
            if state.step < point["step"] < hop.step:
                self._take(point)
        state.reused_steps += hop.step - state.step
        for name in ("step", "epoch", "lr", "epoch_sums", "epoch_seconds", "idle_steps", "steps_key"):
            setattr(state, name, getattr(theirs, name))
        loop.mark_what_is_due(hop.ends_epoch)

    def _catch_up(self) -> None:
        """Does what is due at the loop's step. A validation that the other run has made isn't made again."""
        loop, state = self.loop, self.loop.state
        known = [point for point in self.reuse.history if point["step"] == state.step and "val_loss" in point]
        if state.validation_pending and known:
            self._take(known[0])
            state.validation_pending = False
            state.epoch_end_pending |= loop.stops_early
        loop.catch_up()

    def _take(self, point: Metrics) -> None:
        """Adds one of the other run's validations or epochs to this run's history, logs and files."""
        source, step = self.reuse.source.folder, int(point["step"])
        self.loop.state.history.append(point)
        if not self.loop.trainer.group.leads:
            return
        if "val_loss" not in point:
            self.loop.on_report(Report("training", point))
            return
        if source.answers_at(step).exists():
            self.folder.answers_at(step).write_atomically(source.answers_at(step).read_bytes())
        self.loop.on_report(Report("validation", point, losses=read_row_losses(source, step)))
