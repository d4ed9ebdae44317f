"""The `truetune data` commands."""

import re
from dataclasses import replace
from typing import Annotated

import typer

from truetune.cli.options import (
    Env,
    JsonSchema,
    JudgeModel,
    JudgeUrl,
    Labels,
    MaxTurns,
    Rubric,
    SamplerUrl,
    Timeout,
    Tools,
    option,
    scoring_of,
)
from truetune.cli.running import CARRY_ON, interruptible
from truetune.data.importing.source_row import Documents, Format, Nulls, ReadOptions
from truetune.errors import InputError, quote

app = typer.Typer(
    help="Make manifests: of your own files, or of a teacher's answers.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("import")
def import_(
    file: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Files, globs, folders, a data set's id on the hub, or - for stdin."),
    ],
    output: Annotated[str, option("OUT", "The manifest to write.")],
    prompt: Annotated[str | None, option("P", r"A column, a nested field (a.b), or a template: 'Q: {q}\nA: '.")] = None,
    target: Annotated[
        str | None, option("T", "The same, for what the model is to learn. Left out, the rows are prompts alone.")
    ] = None,
    text: Annotated[str | None, option("T", "The same, for rows of plain text.")] = None,
    chosen: Annotated[str | None, option("T", "The same, for the better answer of a preference pair.")] = None,
    rejected: Annotated[str | None, option("T", "And for the worse one.")] = None,
    feedback: Annotated[str | None, option("COLUMN", "Says whether each answer is good or bad, for KTO.")] = None,
    pairs: Annotated[bool, typer.Option("--pairs", help="Pair good and bad answers to one prompt, for DPO.")] = False,
    messages: Annotated[str | None, option("COLUMN", "A column of whole conversations.")] = None,
    image: Annotated[
        list[str] | None, option("COLUMN", "Holds each row's images: paths, URIs, data URLs or bytes. Implies --chat.")
    ] = None,
    image_root: Annotated[str | None, option("FOLDER", "Where their paths start, if not beside the file.")] = None,
    fetch_images: Annotated[bool, typer.Option("--fetch-images", help="Download those at web addresses.")] = False,
    system: Annotated[str | None, option("TEXT", "A system prompt, or its column. It implies --chat.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Make each pair a user's and an assistant's message.")] = False,
    separator: Annotated[
        str | None, option("TEXT", r"Ends each prompt; left out, \n where it would run into its target.")
    ] = None,
    val_output: Annotated[str | None, option("OUT", "Split off a validation manifest, by prompt.")] = None,
    val_fraction: Annotated[float | None, option("F", "Its share of the rows; 0.1 if left out.")] = None,
    test_output: Annotated[str | None, option("OUT", "Split off a test manifest too, which no job accepts.")] = None,
    test_fraction: Annotated[float | None, option("F", "Its share of the rows; 0.1 if left out.")] = None,
    limit: Annotated[int | None, option("N", "Take only the first N rows.", min=1)] = None,
    sample: Annotated[int | None, option("N", "Take N rows at random, with any labels in proportion.", min=1)] = None,
    seed: Annotated[int | None, option("N", "Of that sample; 0 if left out.")] = None,
    split: Annotated[str | None, option("NAME", "Of files, a folder, a data set or a split column; or all.")] = None,
    allow_missing_shards: Annotated[
        bool, typer.Option("--allow-missing-shards", help="Take numbered files that aren't all there.")
    ] = False,
    subset: Annotated[str | None, option("NAME", "Of a data set that has several.")] = None,
    revision: Annotated[str | None, option("COMMIT", "Of a data set on the hub; or write ID@COMMIT.")] = None,
    job: Annotated[str | None, option("FILE", "Also write a job file that is ready to run.")] = None,
    model: Annotated[str | None, option("NAME", "That job's model; left out, a small one that suits the rows.")] = None,
    add_to: Annotated[str | None, option("JOB", "Add the manifests, with their pins, to this job file.")] = None,
    skipped: Annotated[str | None, option("FILE", "List rows that can't be used here, and go on.")] = None,
    ignore: Annotated[
        list[str] | None, option("NAME", "Import as if this column, key of messages or kind of part weren't there.")
    ] = None,
    keep: Annotated[list[str] | None, option("NAME", "Keep this column in the metadata, for a scorer.")] = None,
    literal: Annotated[bool, typer.Option("--literal", help="Keep cells that hold messages as text.")] = False,
    nulls: Annotated[Nulls | None, typer.Option(help="In tools, their calls and targets that are objects.")] = None,
    class_names: Annotated[
        bool, typer.Option("--class-names/--class-numbers", help="For a column of classes from `datasets`.")
    ] = True,
    drop_duplicates: Annotated[bool, typer.Option("--drop-duplicates", help="Keep the first of equal rows.")] = False,
    id_prefix: Annotated[str, option("TEXT", "Starts each id, to tell several manifests' rows apart.")] = "",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that hold something else.")] = False,
    format: Annotated[Format | None, typer.Option(help="If the file's name doesn't say.")] = None,
    encoding: Annotated[str, option("NAME", "Such as cp1252 or utf-16.")] = "utf-8",
    delimiter: Annotated[
        str | None, option("CHAR", r"Between cells, if the header doesn't show it; \t for a tab.")
    ] = None,
    header_line: Annotated[int | None, option("N", "The header's line, below a title.", min=1)] = None,
    quoting: Annotated[bool | None, typer.Option(help="Whether quotes enclose cells, or are only text.")] = None,
    sheet: Annotated[str | None, option("NAME", "Of a workbook that has several.")] = None,
    cell_formats: Annotated[bool, typer.Option(help="Whether a workbook's 0.15 is 15% where it shows so.")] = True,
    documents: Annotated[Documents, typer.Option(help="What makes one row of a text file.")] = "file",
) -> None:
    """Make a manifest of your files, and print its pin.

    The formats of other trainers and services need no flags. For any other file, it lists the columns.
    """
    from truetune.cli.data.importing import Outputs, import_files
    from truetune.data.importing.cells import CellOptions
    from truetune.data.importing.conversion import ImportOptions
    from truetune.data.importing.fields import ESCAPES
    from truetune.data.importing.images import ImageOptions
    from truetune.data.importing.inputs import Sources
    from truetune.data.importing.writing import Division
    from truetune.storage.location import locate

    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"--delimiter: {quote(delimiter)} can't part cells. Give one character, such as ';'.")
    fractions = {}
    for name, path, fraction in ("val", val_output, val_fraction), ("test", test_output, test_fraction):
        if fraction is not None and not (path and 0 < fraction < 1):
            raise InputError(f"--{name}-fraction: it must be between 0 and 1, and go with --{name}-output FILE.")
        fractions[name] = (fraction or 0.1) if path else 0.0
    if sum(fractions.values()) >= 1:
        raise InputError("--val-fraction and --test-fraction leave no row to train on. Lower one of them.")
    if model and not job:
        raise InputError("--model names the model of a job file. Add --job FILE.")
    if job and add_to:
        raise InputError("--job writes a new job, and --add-to adds to one. Pass only one of them.")
    if sample and limit:
        raise InputError("--limit takes the first rows, and --sample draws from all. Pass only one of them.")
    if seed is not None and not sample:
        raise InputError("--seed chooses the rows of a sample. Add --sample N, or leave it out.")
    if separator:
        if chat or system or text or messages or image:
            raise InputError("--separator ends prompts that are plain text, and these rows have none. Leave it out.")
        separator = re.sub(r"\\[nt\\]", lambda escape: ESCAPES[escape[0]], separator)
    table = delimiter, header_line, quoting
    reading = ReadOptions(
        format, encoding, *table, documents, sheet, split, class_names, cell_formats, allow_missing_shards
    )
    ignored = frozenset(name.strip().casefold() for each in ignore or () for name in each.split(","))
    cells, as_chat = CellOptions(ignored, literal, nulls, system), chat or bool(system or image)
    columns, rows = (prompt, target, text, messages), (as_chat, id_prefix, drop_duplicates, limit)
    options = ImportOptions(reading, cells, *columns, *rows, chosen, rejected, tuple(keep or ()), separator=separator)
    images = ImageOptions(tuple(image or ()), image_root, fetch_images, locate(output).resolve().parent)
    options = replace(options, images=images, feedback=feedback, pairs=pairs)
    if options.is_held_out and (job or add_to or val_output):
        raise InputError(
            f"--split: {quote(split)} is held out, so no job can use it. Leave out --job, --add-to and --val-output."
        )
    names = {"--output": output, "--val-output": val_output, "--test-output": test_output}
    names |= {"--skipped": skipped, "--job": job, "--add-to": add_to}
    given = {flag: name for flag, name in names.items() if name is not None}
    outputs = Outputs(given, Division(fractions, sample, seed or 0), model, overwrite)
    import_files(Sources(file, revision, subset), options, outputs)


@app.command()
def generate(
    teacher: Annotated[str, typer.Argument(metavar="MODEL", help="A run, an adapter, a folder or a hub id.")],
    data: Annotated[str, option("MANIFEST", "The prompts. A row's own target is only a reference for --metric.")],
    output: Annotated[str, option("OUT", "The manifest to write. The raw answers are kept in OUT.answers.")],
    metric: Annotated[list[str] | None, option("M", "Keep only answers that this scorer passes; as for eval.")] = None,
    answer: Annotated[str | None, option("RE", "Its last match stands for an answer, and for a reference.")] = None,
    timeout: Timeout = 60,
    judge_model: JudgeModel = None,
    judge_url: JudgeUrl = None,
    rubric: Rubric = None,
    min_score: Annotated[
        float | None, option("X", "The least sum of scores; by default, 1 for each metric and 0.5 for a local judge.")
    ] = None,
    max_new_tokens: Annotated[int, option("N", "An answer that doesn't end by then is left out.", min=1)] = 256,
    labels: Labels = None,
    json_schema: JsonSchema = None,
    tool: Tools = None,
    env: Env = None,
    max_turns: MaxTurns = None,
    sampler_url: SamplerUrl = None,
    temperature: Annotated[float, option("T", "0 takes the likeliest token.")] = 0,
    samples: Annotated[int, option("N", "Answers to each prompt. Each distinct one is a row.", min=1, max=1024)] = 1,
    seed: Annotated[int, option("N", "Of the random draws.")] = 0,
    batch_size: Annotated[
        int, option("N", "Answers that are written and saved together; try 128 on GPUs.", min=1)
    ] = 32,
    chat_template: Annotated[str | None, option("T", "chatml, plain or a .jinja file, for the teacher.")] = None,
    workers: Annotated[int | None, option("N", "By default, one for each GPU, or else each core.", min=1)] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file that holds something else.")] = False,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Let the model run its code.")] = False,
) -> None:
    """Have a teacher answer a manifest's prompts, make a manifest of its answers, and print its pin.

    Run again, it goes on from where it stopped.
    """
    from truetune.cli.constraining import AnswerForm
    from truetune.cli.data.generating import WritingOptions, generate_data
    from truetune.cli.episodes import Acting

    sampling = (
        max_new_tokens,
        AnswerForm.of(labels, json_schema),
        Acting(tool, env, max_turns, sampler_url),
        temperature,
        samples,
        seed,
        batch_size,
    )
    options = WritingOptions(
        teacher,
        data,
        output,
        metric or [],
        answer,
        scoring_of(metric or [], timeout, judge_model, judge_url, rubric),
        min_score,
        *sampling,
        chat_template,
        workers,
        overwrite,
        trust_remote_code,
    )
    with interruptible(CARRY_ON):
        generate_data(options)
