"""The `truetune data` commands."""

from typing import Annotated

import typer

from truetune.cli.options import option
from truetune.data.importing.source_row import Documents, Format, ReadOptions
from truetune.errors import InputError, quote
from truetune.storage.location import locate

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(help="Import your own files as manifests to train on.", no_args_is_help=True, rich_markup_mode=None)


@app.command("import")
def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="CSV, TSV, JSON, JSON Lines, Parquet or text; or .gz.")],
    output: Annotated[str, option("OUT", "The manifest to write.")],
    prompt: Annotated[str | None, option("P", r"A column, a nested field (a.b), or a template: 'Q: {q}\nA: '.")] = None,
    target: Annotated[str | None, option("T", "The same, for what the model is to learn.")] = None,
    text: Annotated[str | None, option("T", "The same, for rows of plain text.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Make each pair a user's and an assistant's message.")] = False,
    val_output: Annotated[str | None, option("OUT", "Split off a validation manifest, by prompt.")] = None,
    val_fraction: Annotated[float | None, option("F", "Its share of the rows; 0.1 if left out.")] = None,
    job: Annotated[str | None, option("FILE", "Also write a job file that is ready to run.")] = None,
    model: Annotated[str | None, option("NAME", f"That job's model; {STARTER_MODEL} if left out.")] = None,
    skipped: Annotated[str | None, option("FILE", "List rows that can't be used here, and go on.")] = None,
    drop_duplicates: Annotated[bool, typer.Option("--drop-duplicates", help="Keep the first of equal rows.")] = False,
    id_prefix: Annotated[str, option("TEXT", "Starts each id, to tell several manifests' rows apart.")] = "",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a job, or a file that is no manifest.")
    ] = False,
    format: Annotated[Format | None, typer.Option(help="If the file's name doesn't say.")] = None,
    encoding: Annotated[str, option("NAME", "Such as cp1252 or utf-16.")] = "utf-8",
    delimiter: Annotated[
        str | None, option("CHAR", r"Between cells, if the header doesn't show it; \t for a tab.")
    ] = None,
    header_line: Annotated[int | None, option("N", "The header's line, below a title.", min=1)] = None,
    quoting: Annotated[bool, typer.Option(help="Whether quotes enclose cells, or are only text.")] = True,
    documents: Annotated[Documents, typer.Option(help="What makes one row of a text file.")] = "file",
) -> None:
    """Make a manifest of a file, and print its pin.

    Alpaca, ShareGPT, OpenAI chat and prompt/completion files need no flags. For any other, it lists the columns.
    """
    from truetune.cli.importing import import_file
    from truetune.data.importing.conversion import ImportOptions

    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"--delimiter: {quote(delimiter)} can't part cells. Give one character, such as ';'.")
    if val_fraction is not None and not (val_output and 0 < val_fraction < 1):
        raise InputError("--val-fraction: it must be between 0 and 1, and go with --val-output FILE.")
    if model and not job:
        raise InputError("--model names the model of a job file. Add --job FILE.")
    reading = ReadOptions(format, encoding, delimiter, header_line, quoting, documents)
    options = ImportOptions(locate(file), reading, prompt, target, text, chat, id_prefix, drop_duplicates)
    names = {"--output": output, "--val-output": val_output, "--skipped": skipped, "--job": job}
    given = {flag: name for flag, name in names.items() if name is not None}
    import_file(options, given, val_fraction or 0.1, model or STARTER_MODEL, overwrite)
