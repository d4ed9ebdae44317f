"""Checks a job's tokenised rows against each other, the model and the objective, and plans the steps."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from truetune.data.index import SplitIndex, build_index, refuse_leaks
from truetune.data.mixture import stages_of
from truetune.data.plan import Plan, training_plan, validation_plan
from truetune.data.rows import FEEDBACK, PREFERENCE
from truetune.data.teacher_cache import BF16_ON_CPU, TeacherCache, teacher_cache
from truetune.errors import InputError, ManifestError, counted, quote
from truetune.job.schema import TEACHER, Job, Split
from truetune.preflight.advice import quantisation_warnings, rate_warnings
from truetune.preflight.checked_data import CheckedData
from truetune.preflight.defaults import for_data_size, gpu_pack_tokens, is_for_gpus
from truetune.preflight.images import check_images
from truetune.preflight.inputs import Inputs
from truetune.preflight.model_info import ModelInfo
from truetune.preflight.on_policy import OnPolicyJob
from truetune.preflight.precision import expects_bf16_on_cpu
from truetune.preflight.stop_tokens import teacher_ends, unseen_stops
from truetune.preflight.tasks import choose_tasks
from truetune.preflight.validation_rows import inherited_prompts, unseen_rows
from truetune.train.schedule import Schedule


def check_data(inputs: Inputs, info: ModelInfo, tables: Mapping[Split, Iterable[pa.Table]]) -> CheckedData:
    """Makes the checks that span rows, and plans the steps. `tables` are each split's token tables, in file order."""
    job = inputs.job
    warnings: list[str] = []
    notes: list[str] = []
    indexes = {split: build_index(manifest, tables[split], job.data) for split, manifest in inputs.manifests.items()}
    train = indexes["train"]
    for index in indexes.values():
        _check_kind_of_rows(job, index)
    whole_logit_copies = _check_objective(inputs, info, train)

    ends = teacher_ends(info, train.kinds)
    caches = {}
    if job.cached_teacher:  # before validation loses any rows, so that other runs can share the caches
        caches = {split: _teacher_cache(inputs, info, index, ends) for split, index in indexes.items()}

    seen = 0
    inherited: list[str] = []
    if "val" in indexes:
        refuse_leaks(train, indexes["val"])
        inherited, unknown = inherited_prompts(job, indexes["val"], inputs.earlier(), inputs.memo)
        indexes["val"], seen = unseen_rows(job, indexes["val"], train, inherited)
        warnings += [f"{indexes['val'].manifests}: {each}" for each in unknown]
    if seen:
        whose = "this run's training data, or an earlier one's" if inherited else "the training data"
        what = "prompt or image" if train.images else "prompt"
        notes.append(f"Validation leaves out {counted(seen, 'row')} whose {what} is in {whose}.")
    val = indexes.get("val")

    job = for_data_size(job, sum(part.quota for part in stages_of(train, job.data)[0]))
    for index in indexes.values():
        warnings += _check_lengths(job, index, info)
    if job.method.rows == "feedback" and not all(train.balance):
        kind = "good" if train.balance[0] else "bad"
        warnings.append(f"{train.manifests}: every answer is marked {kind}. KTO learns far more from both kinds.")
    warnings += rate_warnings(job.train.learning_rate)
    warnings += job.objective_settings.warnings() if job.objective_settings else []
    on_policy = OnPolicyJob.of(job, info, inputs.rewards, inputs.world)
    if on_policy:
        warnings += on_policy.check(indexes.values())
    training, validation = _plans(job, info, train, val, on_policy)
    warnings += _check_plans(job, training, validation)
    images = check_images(inputs, info, indexes, int(training.examples.lengths.max()))
    warnings += Schedule(job.train, training.total_steps, training.epoch_steps).warnings()

    stop_tokens = _stop_tokens_to_train(inputs, info, train, notes)
    trained_tokens = info.new_tokens + stop_tokens
    if on_policy:
        on_policy.check_server(
            int(training.examples.lengths.max()), bool(trained_tokens), bool(images.paths), inputs.resumes
        )
    if inputs.adapter:
        warnings += inputs.adapter.check(job, inputs.base, info, trained_tokens)
    warnings += quantisation_warnings(job, info)
    if job.export:
        from truetune.export.gguf.writing import check_export  # it imports gguf

        check_export(inputs.base, info.config, job.export.gguf, "export.gguf")
    tasks = choose_tasks(job, inputs.scorers, info, val or train, validation.examples, inputs.world)
    return CheckedData(
        train=job.train,
        indexes=indexes,
        seen_val_rows=seen,
        inherited_prompts=inherited,
        training=training,
        validation=validation,
        warnings=warnings + tasks.warnings,
        notes=notes,
        caches=caches,
        teacher_ends=ends,
        trained_tokens=trained_tokens,
        tasks=tasks,
        needs_start_logprobs=job.method.needs_start_logprobs,
        policy_task=on_policy.task if on_policy else None,
        whole_logit_copies=whole_logit_copies,
        images=images,
    )


def _teacher_cache(inputs: Inputs, info: ModelInfo, index: SplitIndex, ends: tuple[int, ...]) -> TeacherCache:
    """Returns a split's teacher cache. One job has two on CPUs: for processors with bf16, and for those without."""
    job = inputs.job
    assert job.cached_teacher
    pin = inputs.identity[TEACHER]
    has_4_bit_experts = bool(info.teacher and info.teacher.sizes.is_quantised and info.teacher.sizes.experts)
    ends_of_stages = {sum(index.counts[:end]) for end in index.manifests.stage_ends}
    stage_starts = tuple(sorted(ends_of_stages - {0, len(index.examples)}))
    usual, in_bf16 = (
        teacher_cache(job.cached_teacher, precision, pin, info.tokenizer, index, ends, has_4_bit_experts, stage_starts)
        for precision in (job.train.precision, BF16_ON_CPU)
    )
    earlier = inputs.earlier()
    if earlier and earlier.began:  # it keeps its cache on any machine
        recorded = [each.teacher_cache or "" for each in earlier.pins.manifests.values()]
        for cache in (usual, in_bf16):
            if any(folder.endswith(cache.folder.name) for folder in recorded):
                return cache
    return in_bf16 if expects_bf16_on_cpu(job, earlier.device if earlier else None) else usual


def _check_kind_of_rows(job: Job, index: SplitIndex) -> None:
    """Raises if the method needs preference pairs or feedback and some row isn't that, or the other way round."""
    wants_thumbs = job.method.rows == "feedback"
    if len(misfits := index.examples.rows[(index.thumbs[index.examples.rows] != 0) != wants_thumbs]):
        cause = "is feedback, which may hold a bad answer. Add `kto: {}` to the job, and name only such manifests."
        if wants_thumbs:
            cause = f"says neither good nor bad, which kto needs. Make {FEEDBACK} rows with `data import --feedback`."
        raise ManifestError(f"{index.where(misfits[0])}: the row {cause}")
    wants_pairs = job.method.rows == "pairs"
    misfits = index.examples.rows[(index.examples.rejected > 0) != wants_pairs]
    if not len(misfits):
        return
    if wants_pairs:
        cause = (
            f"has no chosen and rejected answers, which the {job.objective_key} section needs. Remove that section, "
            f"or make {PREFERENCE} rows with `truetune data import --chosen ... --rejected ...`."
        )
    else:
        cause = "is a preference pair. Add `preference: {loss: dpo}` to the job, and name only manifests of such rows."
    raise ManifestError(f"{index.where(misfits[0])}: the row {cause}")


def _check_objective(inputs: Inputs, info: ModelInfo, train: SplitIndex) -> float:
    """Raises if the objective can't train this model or the first example. Returns its `whole_logit_copies`."""
    from truetune.losses.objective import objective_class  # these import torch
    from truetune.losses.router import balancing_loss_of, check_takes_router_loss

    objective = objective_class(inputs.job.objective_settings)
    if balancing_loss_of(info.module):
        check_takes_router_loss(objective)
    first = train.example_at(int(train.examples.rows[0]), info.tokenizer)
    objective.check(inputs.functions, first, info.sizes.vocabulary)
    return objective.whole_logit_copies(inputs.functions)


def _check_lengths(job: Job, index: SplitIndex, info: ModelInfo) -> list[str]:
    """Returns warnings about overlength rows, and about a row that is longer than a model's context.

    The second is an error instead if the model can't be trained past its context.
    """
    warnings = []
    if index.rejections:
        warnings.append(
            f"{index.manifests}: {len(index.rejections):,} of {len(index.id_hashes):,} rows are over "
            f"data.max_seq_len ({job.data.max_seq_len}) and left out. A run lists them in rejections.jsonl."
        )
    position = int(index.examples.lengths.argmax())
    length = index.examples.lengths[position]
    for who, model in {"model": info, "teacher": info.teacher}.items():
        if model is None or model.context is None or length - 1 <= model.context:  # the last token isn't fed in
            continue
        message = (
            f"{index.where(index.examples.rows[position])}: the row is {length:,} tokens, but the {who} was made for "
            f"{model.context:,}. Set data.max_seq_len to that, and data.overlength to exclude."
        )
        if not model.extrapolates:
            raise ManifestError(message)
        warnings.append(message)
    return warnings


def _plans(
    job: Job, info: ModelInfo, train: SplitIndex, val: SplitIndex | None, on_policy: OnPolicyJob | None
) -> tuple[Plan, Plan]:
    """Returns the plans of training and of validation."""
    val_examples = val.examples if val else None
    val_parts = stages_of(val, job.data)[0] if val else ()
    stages = stages_of(train, job.data)
    if on_policy:
        training = on_policy.training_plan(train, stages)
        return training, on_policy.validation_plan(val_examples, training, val_parts)
    pack_tokens = gpu_pack_tokens(info) if is_for_gpus(job, info) else None
    training = training_plan(train.examples, job.train, pack_tokens, stages, train.slots)
    return training, validation_plan(val_examples, training, val_parts)


def _check_plans(job: Job, training: Plan, validation: Plan) -> list[str]:
    """Returns a warning if some workers will idle. Raises if train.best_by names a manifest with no rows left."""
    for part in validation.parts():
        if not part.count and job.train.best_by == f"val_loss_{part.name}":
            raise InputError(
                f"train.best_by: every row of {part.name} is overlength or has a training prompt. Name another metric."
            )
    if job.cluster.most_workers <= training.packs_per_step:
        return []
    return [
        f"A step has {training.packs_per_step} packs, so some of the {job.cluster.most_workers} workers will "
        "idle. Raise train.packs_per_step, up to train.batch_size."
    ]


def _stop_tokens_to_train(inputs: Inputs, info: ModelInfo, train: SplitIndex, notes: list[str]) -> tuple[int, ...]:
    """Returns the stop tokens whose embedding and head rows a LoRA run must train too. Adds a note to `notes`.

    For a new run it raises if LoRA adapts the embedding, since PEFT can't also train its rows.
    """
    unseen = unseen_stops(inputs.job, inputs.base, info, train.kinds)
    if inputs.base.head or not unseen:
        return ()
    fact = (
        f"The chat template ends a turn with {' or '.join(map(quote, unseen))}, which the base model doesn't stop on."
    )
    adapts_embedding, _ = info.adapted_ends
    if not adapts_embedding:
        notes.append(f"{fact} So that it learns to, those rows of the embedding and the head are trained too.")
        return tuple(unseen.values())
    if inputs.resumes:
        return ()
    # PEFT can't both adapt the embedding and train a row of it.
    raise InputError(f"lora.target_modules: {fact} For it to learn to, name its head as well as its embedding.")
