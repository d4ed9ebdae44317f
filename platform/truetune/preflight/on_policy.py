"""The checks and the plans of a job whose model writes the answers that it trains on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from truetune.data.index import ExampleIndex, SplitIndex
from truetune.data.mixture import Stage
from truetune.data.plan import Plan, training_plan, validation_plan
from truetune.data.tokenize.question import Question
from truetune.errors import InputError
from truetune.evaluation.episodes.world import World
from truetune.evaluation.scoring.scorers import Scorer, Scorers
from truetune.evaluation.task import Task
from truetune.evaluation.vllm import VllmServer
from truetune.job.schema import Job
from truetune.preflight.defaults import is_for_gpus
from truetune.preflight.model_info import ModelInfo
from truetune.storage.location import locate


def find_rewards(job: Job, resumes: bool = False, judge: Scorer | None = None) -> Scorers | None:
    """Returns the scorers whose sum is a sampled answer's reward, if the job's method has any."""
    rollouts = job.method.rollouts
    if not (rollouts and rollouts.rewards):
        return None
    keys = f"{rollouts.section}.rewards", f"{rollouts.section}.answer"
    return Scorers.of(rollouts.rewards, rollouts.answer, keys, job.scoring, judge, tries_judge=not resumes)


def check_server_settings(job: Job) -> None:
    """Raises if the job has a sampler.url, and trains in a way that a vLLM server can't follow."""
    if not job.sampler.url:
        return
    lora, rollouts = job.lora, job.method.rollouts
    has_disk = locate(job.sampler.folder or str(job.output)).is_local
    for is_so, problem, fix in [
        (not (rollouts and rollouts.takes_server), "only GRPO's loss corrects for another sampler", "Add grpo"),
        (not lora, "the job trains every weight, and a server is sent only each step's adapter", "Add `lora: {}`"),
        (job.model.quantize, "its base in 4 bits isn't the server's", "Leave out model.quantize"),
        (
            lora and (lora.use_dora or lora.modules_to_save or lora.experts),
            "vLLM is sent only plain LoRA",
            "Leave out lora.use_dora, lora.modules_to_save and lora.experts",
        ),
        (not has_disk, "vLLM reads an adapter from a disk", "Set sampler.folder to one that the server mounts too"),
    ]:
        if is_so:
            raise InputError(f"sampler.url: {problem}. {fix}, or leave sampler.url out.")


def _questions(index: SplitIndex) -> Iterator[Question]:
    return (Question.from_json(stored.as_py(), []) for stored in index.questions)


@dataclass(frozen=True)
class OnPolicyJob:
    """A job whose model samples its own answers, with the `task` that says how they are sampled and scored."""

    job: Job
    info: ModelInfo
    task: Task

    @staticmethod
    def of(job: Job, info: ModelInfo, rewards: Scorers | None, world: World | None) -> "OnPolicyJob | None":
        """Returns the on-policy view of a job, or None if the job's model doesn't write its own answers."""
        if not (rollouts := job.method.rollouts):
            return None
        context = min((each.context for each in (info, info.teacher) if each and each.context), default=None)
        task = Task(info.tokenizer, info.all_stops, context, rollouts.max_new_tokens, rewards)
        return OnPolicyJob(job, info, task.with_world(world, "model.chat_template"))

    def check_server(self, longest: int, has_other_weights: bool, has_images: bool, resumes: bool) -> None:
        """Raises unless any server of sampler.url can sample for the job. A run that has begun waits for it instead."""
        if not (url := self.job.sampler.url):
            return
        if has_other_weights:
            raise InputError(
                "sampler.url: the job trains the rows of new tokens or stop tokens, which vLLM can't load from an "
                "adapter. Fine-tune first and name that run's model/ as model.name, or leave sampler.url out."
            )
        if has_images:
            raise InputError("sampler.url: prompts reach it as token ids alone, and these have images. Leave it out.")
        if not resumes:
            temperature = getattr(self.job.objective_settings, "temperature", 1)
            VllmServer(url, "sampler.url").base_id(self.job.model.name, temperature, longest)

    def check(self, indexes: Iterable[SplitIndex]) -> list[str]:
        """Raises if the rewards can't score some row, and returns warnings."""
        warnings = []
        if self.job.lora and self.job.lora.dropout:
            warnings.append("lora.dropout is not used: the model that learns must be the one that wrote the answers.")
        if not self.task.scorers:
            return warnings
        for index in indexes:
            self.task.check(_questions(index))
            if too_long := sum(len(each.target) > self.task.max_new_tokens for each in _questions(index)):
                warnings.append(
                    f"{index.manifests}: {too_long:,} of the {len(index.questions):,} references are longer than "
                    f"{self.job.objective_key}.max_new_tokens ({self.task.max_new_tokens}), so such an answer would be "
                    "cut off. Raise it."
                )
        return warnings

    def training_plan(self, prompts: SplitIndex, stages: tuple[Stage, ...]) -> Plan:
        """Returns the plan of the training steps, with each prompt sized as if its answers had the greatest length.

        By default a pack has about as many answers as the sampler takes in one batch, and on CPUs a step has at least
        two packs.
        """
        from truetune.model.sampling.sampler import GROUP_ROWS  # it imports torch

        train = self.job.train
        on_gpus = is_for_gpus(self.job, self.info)
        groups = train.batch_size * self.job.method.answers_per_prompt // GROUP_ROWS["cuda" if on_gpus else "cpu"]
        groups = max(groups, 1 if on_gpus else 2)
        packs = train.packs_per_step or 1 << (groups.bit_length() - 1)  # rounded down to a power of two
        examples = self._answered(prompts.examples, self.job.method.answers_per_prompt)
        return training_plan(examples, train.model_copy(update={"packs_per_step": packs}), None, stages, prompts.slots)

    def validation_plan(self, prompts: ExampleIndex | None, training: Plan, parts: Stage) -> Plan:
        """Returns the validation plan. Each prompt gets one answer, and a step has as many answers as in training."""
        wider = replace(training, batch_size=training.batch_size * self.job.method.answers_per_prompt)
        return validation_plan(None if prompts is None else self._answered(prompts, 1), wider, parts)

    def _answered(self, prompts: ExampleIndex, count: int) -> ExampleIndex:
        return prompts.with_answers(count, self.task.max_new_tokens, self.task.context)
