"""Turns --tool, --env and --sampler-url into how a command's models act, and who samples for them."""

from dataclasses import dataclass, replace

from truetune.errors import InputError
from truetune.evaluation.episodes.world import World
from truetune.evaluation.evaluator import Candidate
from truetune.evaluation.vllm import ServedAdapter, ServerSampler, VllmServer
from truetune.export.merge.adapters import CONFIG, WEIGHTS, read_adapter
from truetune.job.hashes import hash_file
from truetune.job.method import Episodes
from truetune.job.schema import NEW_TOKENS, Scoring
from truetune.job.section import web_address
from truetune.preflight.named_models import run_folder_of, run_of
from truetune.runs.verification import recorded_job
from truetune.storage.location import locate

URL = "--sampler-url"


@dataclass(frozen=True)
class Acting:
    tools: list[str] | None
    env: str | None
    max_turns: int | None
    url: str | None

    def applied(
        self, candidates: list[Candidate], scoring: Scoring, room: int | None, is_constrained: bool
    ) -> tuple[list[Candidate], int | None]:
        """Returns the candidates, whose answers are episodes if the flags or the first run among them say so.

        It also returns the most tokens of an answer: `room`, or for episodes by default what that run allowed.
        """
        jobs = (recorded_job(record) for each in candidates if (record := run_of(each.name)))
        rollouts = next(
            (job.method.rollouts for job in jobs if job.method.rollouts and job.method.rollouts.episodes), None
        )
        episodes = (
            Episodes(tuple(self.tools or ()), self.env) if self.tools or self.env else rollouts and rollouts.episodes
        )
        if is_constrained and (episodes or self.url):
            raise InputError(f"--labels and --json-schema hold one answer of our own sampler, and no episode or {URL}.")
        if not episodes:
            if self.max_turns:
                raise InputError("--max-turns: nothing replies to the model. Add --tool or --env.")
            return candidates, room
        if any(each.files.head for each in candidates):
            raise InputError("--tool and --env go with a model that writes text. Leave them out.")
        world = World.of(
            replace(episodes, max_turns=self.max_turns or episodes.max_turns), scoring, ("--tool", "--env")
        )
        tasks = [replace(each.task.with_world(world, "--chat-template"), counts_turns=True) for each in candidates]
        usual = rollouts.max_new_tokens if rollouts else NEW_TOKENS
        return [replace(each, task=task) for each, task in zip(candidates, tasks, strict=True)], room or usual

    def served(self, candidate: Candidate) -> Candidate:
        """Returns the candidate with the server as its sampler, if one is named. It must have the model or its base."""
        if not self.url:
            return candidate
        try:
            server = VllmServer(web_address(self.url), URL)
        except ValueError as error:
            raise InputError(f"{URL}: {error}.") from None
        if candidate.files.head or candidate.has_images or not candidate.task.max_new_tokens:
            raise InputError(f"{URL}: it only writes answers to text, for a --metric or an --output. Leave it out.")
        longest, path = candidate.longest + candidate.task.max_new_tokens - 1, locate(candidate.name)
        if (run := run_folder_of(candidate.name)) and path.name not in ("model", "adapter"):
            path = run.adapter if run.adapter.exists() and not server.has(str(run.model.resolve())) else run.model
        model: str | ServedAdapter
        if path.is_local and (path / CONFIG).is_file():
            with path.local_copy() as folder:
                base = read_adapter(candidate.name, folder).settings.base_model_name_or_path
            server.base_id(str(base), 1, longest)
            model = ServedAdapter(f"truetune-{hash_file(path / WEIGHTS)[:16]}", lambda: str(path.resolve()))
        else:
            model = server.base_id(str(path.resolve()) if path.exists() else candidate.name, 1, longest)
        return replace(candidate, server=ServerSampler(server, lambda: model))
