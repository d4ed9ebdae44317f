"""run.json: which job a run folder holds, and what it was computed with."""

import time
import uuid
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from truetune.data.prompting import Prompting
from truetune.errors import InputError, quote
from truetune.job.schema import TEACHER, Job
from truetune.runs.environment import Environment, library_versions
from truetune.runs.folder import RunFolder, read_json, write_json
from truetune.runs.upgrade import FORMAT_VERSION, upgrade

T = TypeVar("T")
IfAny = Annotated[T | None, Field(exclude_if=lambda value: value is None)]  # the file leaves out a null
Hashes = dict[str, str]  # each file's SHA-256, by its name


class RecordPart(BaseModel):
    """The base of the frozen models that a run folder stores as JSON."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class PinnedManifest(RecordPart):
    path: str  # as the job names it
    file: str  # absolute
    sha256: str
    examples: int
    teacher_cache: IfAny[str] = None  # on a split's first manifest


class PinnedModel(RecordPart):
    name: str
    pin: str  # the hub's commit, or one hash over a folder's files
    files: Hashes


class PinnedAdapter(PinnedModel):
    parent_run_id: str | None


class PinnedFile(RecordPart):
    file: str
    sha256: IfAny[str] = None


class Pins(RecordPart):
    """What the run read. Each manifest is under its own name: train, or train.0 in a list."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, PinnedManifest]

    model: PinnedModel
    teacher: IfAny[PinnedModel] = Field(default=None, alias="distill.teacher")
    adapter: IfAny[PinnedAdapter] = None  # that the run went on from
    chat_template: IfAny[PinnedFile] = None
    scorers: dict[str, PinnedFile] = {}  # by file.py:function
    functions: dict[str, PinnedFile] = {}  # that the objective calls, by their keys in the job

    @property
    def manifests(self) -> dict[str, PinnedManifest]:
        return self.__pydantic_extra__

    @property
    def models(self) -> dict[str, PinnedModel]:
        """The base and any teacher, by their sections of the job."""
        return {"model": self.model} | ({TEACHER: self.teacher} if self.teacher else {})


class SweepNotes(RecordPart):
    """What a trial's record says of its sweep."""

    id: str
    name: str
    overrides: dict[str, Any] = {}
    withheld: bool = True  # it hasn't won, so its model is not merged, logged or registered
    pauses: dict[str, dict[str, Any]] = {}  # the validation at the end of each round, by the round's share of the steps
    diverged: IfAny[str] = None  # the error that ended it


class CorrectedScorer(RecordPart):
    """A scorer that failed during the run, and that the user edited before resuming."""

    key: str  # such as grpo.rewards.correct
    failed: str  # its pin then,
    corrected: str  # and since


class Departure(RecordPart):
    """Something that a Session's caller did and that the job doesn't say, with the first step at which it did."""

    what: Literal["loss", "examples", "accumulation", "rate", "end"]
    step: int
    pin: IfAny[str] = None  # of a loss function; a loss with none is a return to the job's own


class RunRecord(RecordPart):
    format_version: int = FORMAT_VERSION
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    started: float = Field(default_factory=time.time)
    job: Job  # with every default written out
    identity: dict[str, Any]  # the hashes and settings that make the model, as the job gave them
    pins: Pins
    prompting: Prompting
    kinds: list[str]  # of the training rows
    inherited_prompts: list[str] = []  # hashes of the validation prompts that a run before this one trained on
    auto_class: str  # transformers' class that loads the model
    appends_eos: bool = False  # whether the tokenizer, left to its defaults, ends a text with EOS
    used: dict[str, int | float] = {}  # the settings that the plan has changed, and the run's sizes
    left_open: IfAny[list[str]] = None  # the keys that the job left out, and that its data or its cluster decided
    reused_from: IfAny[list[str]] = None  # the runs whose steps it has taken, and those whose steps they had
    peft_targets: IfAny[str | list[str]] = None  # as `ModelFiles.peft_targets`
    start: IfAny[Hashes] = None  # of the random weights that a model from scratch starts with
    device: dict[str, Any] | None = None  # with `versions`, what the workers began step 1 with
    versions: dict[str, str] = Field(default_factory=library_versions)
    last_device: dict[str, Any] = {}  # of the latest attempt, which may have lost a kernel or the fast path
    changes: list[str] = []  # of the environment since step 1
    failed_scorer: IfAny[str] = None  # the pin of a scorer that ended the latest attempt, and so may be corrected
    corrected_scorers: list[CorrectedScorer] = []
    departures: list[Departure] = []  # with any, the job alone no longer names the model
    warnings: list[str] = []
    outputs: dict[str, Hashes] = {}  # of adapter/, model/ and gguf/, once the run is finished
    saved_in_fp32: IfAny[str] = None  # why, if the model is saved so although its base and its job don't say so
    gguf: IfAny[str] = None  # the type of the file in gguf/
    experiments: list[str] = []  # every mlflow.experiment that the job has named; its MLflow run is in one of them
    registered: IfAny[str] = None  # the address of its version in MLflow's registry
    replays: IfAny[bool] = None  # true in the scratch run of `verify --replay`, if the run has stored its rollouts
    sweep: IfAny[SweepNotes] = None

    @property
    def began(self) -> bool:
        """Whether the run's workers ever loaded the model. Until then it has nothing to lose."""
        return bool(self.device)

    @property
    def saved_dtype(self) -> str | None:
        """The dtype of the run's model, as a job names it, or None if each tensor has the base's."""
        return "fp32" if self.saved_in_fp32 else self.job.model.dtype

    @property
    def is_withheld(self) -> bool:
        return bool(self.sweep and self.sweep.withheld)

    @property
    def environment(self) -> Environment:
        return {"device": self.device, "versions": self.versions}


def read_record(folder: RunFolder) -> RunRecord:
    if not folder.record.is_file():
        raise InputError(f"{folder.path}: not a run folder, since it has no run.json. Name a job's output.")
    stored = read_json(folder.record)
    if stored.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{folder.record}: format_version is {quote(stored.get('format_version'))}, but this release "
            f"reads up to {FORMAT_VERSION}. Upgrade Truetune, or set another output."
        )
    try:
        return RunRecord.model_validate(upgrade(stored))
    except ValidationError as errors:
        error = errors.errors()[0]
        fault = f"{quote('.'.join(map(str, error['loc'])))}: {error['msg']}"
    except (LookupError, TypeError, AttributeError) as error:
        fault = repr(error)
    raise InputError(f"{folder.record}: can't be read ({fault}). Restore it from a copy, or upgrade Truetune.")


def finished_record(folder: RunFolder) -> RunRecord:
    record = read_record(folder)
    if not (folder.summary.exists() and record.outputs):
        raise InputError(f"{folder.path}: the run isn't finished, so it has no model. Run its job again to finish it.")
    return record


def earlier_record(folder: RunFolder) -> RunRecord | None:
    """Returns the record of the run that the folder holds, or None if a run can start there."""
    if folder.record.exists():
        return read_record(folder)
    ours = (folder.summary, folder.failure, folder.rejections, folder.logs, folder.checkpoints)
    for path in (
        *ours,
        folder.answers,
        folder.losses,
        folder.visits,
        folder.scores,
        folder.rollouts,
        folder.start_logprobs,
        folder.start,
        folder.adapter,
        folder.model,
    ):
        if path.exists():
            raise InputError(
                f"{folder.path}: is not a run folder, but holds {path.name}, which a run would overwrite. "
                "Set another output."
            )
    return None


def write_record(folder: RunFolder, record: RunRecord, **changes: Any) -> None:
    record = record.model_copy(update=changes)
    experiments = sorted({*record.experiments, record.job.mlflow.experiment})
    write_json(folder.record, record.model_dump(mode="json") | {"experiments": experiments})


def release(folder: RunFolder) -> bool:
    """Lets a trial's model be merged, logged and registered from now on. Returns whether it was withheld."""
    if withheld := folder.record.exists() and read_record(folder).is_withheld:
        note_trial(folder, withheld=False)
    return withheld


def note_trial(folder: RunFolder, **entries: Any) -> None:
    """Adds to what a trial's record says of its sweep."""
    record = read_record(folder)
    write_record(folder, record, sweep=SweepNotes(**dict(record.sweep or {}) | entries))


def pin_name(key: str) -> str:
    """Returns a manifest's name among the record's pins: train, or train.0 in a list."""
    return key.removeprefix("data.")
