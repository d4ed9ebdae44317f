"""The commands that take a model. As in `app.py`, each imports what it needs when it runs."""

import sys
from typing import Annotated

import typer

from truetune.cli.options import (
    Env,
    JsonSchema,
    JudgeModel,
    JudgeUrl,
    Labels,
    ManyAdapters,
    MaxTurns,
    Rubric,
    SamplerUrl,
    Timeout,
    Tools,
    option,
    scoring_of,
)
from truetune.cli.running import interruptible
from truetune.errors import InputError

app = typer.Typer()


@app.command(cls=ManyAdapters)
def merge(
    base_model: Annotated[str, option("M", "A hub id, a folder or its URI.")],
    adapters: Annotated[list[str], option("A [B ...]", "In order. Each is a PEFT folder, a hub id or a run.")],
    output: Annotated[str, option("DIR", "A new or empty folder, or its URI.")],
    dtype: Annotated[str | None, option("D", "fp32, fp16 or bf16. By default a run's own, and else bf16.")] = None,
    device_map: Annotated[str, option("DEV", "auto, cpu, cuda or cuda:N.")] = "auto",
    revision: Annotated[
        str | None, option("COMMIT", "The base's, if not the one that the first adapter names.")
    ] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Let the base run its code.")] = False,
    shard_gb: Annotated[float, option("GB", "The size at which a new file starts.", min=0, max=10**6)] = 5,
    registered_model: Annotated[str | None, option("NAME", "Log the model in MLflow, and register it.")] = None,
    mlflow: Annotated[str | None, option("URI", "The tracking URI; by default as in a job.")] = None,
    experiment: Annotated[str | None, option("NAME", "MLflow's experiment; truetune if left out.")] = None,
) -> None:
    """Merge LoRA adapters into a model that stands alone."""
    from truetune.cli.models.merging import MergeOptions, merge_models

    tracking = {"registered_model": registered_model, "tracking_uri": mlflow, "experiment": experiment}
    options = MergeOptions(
        base_model, revision, trust_remote_code, adapters, output, dtype, device_map, shard_gb, tracking
    )
    with interruptible():
        merge_models(options)


@app.command()
def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run, an adapter or a model: a folder or a hub id.")],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="The text, or - for stdin. Left out, you chat with it.")
    ] = None,
    image: Annotated[
        list[str] | None, option("FILE", "An image to show before the text. Repeat it for several.")
    ] = None,
    system: Annotated[str | None, option("TEXT", "A system prompt in place of training's, or '' for none.")] = None,
    tools: Annotated[str | None, option("FILE", "A JSON array of tools in place of training's.")] = None,
    no_tools: Annotated[bool, typer.Option("--no-tools", help="Leave out the tools of training.")] = False,
    like: Annotated[str | None, option("MANIFEST", "Take the system prompt and the tools from its first row.")] = None,
    as_is: Annotated[bool, typer.Option("--as-is", help="Don't put the text into the prompt's template.")] = False,
    chat: Annotated[bool | None, typer.Option(help="Apply the chat template. By default, as it was trained.")] = None,
    answer: Annotated[str | None, option("TEXT", "For a reward model: the answer to PROMPT that it scores.")] = None,
    labels: Labels = None,
    json_schema: JsonSchema = None,
    max_new_tokens: Annotated[int, option("N", "The most that it may write.", min=1)] = 256,
    temperature: Annotated[float, option("T", "Above 0, it samples.", min=0, max=100)] = 0,
    seed: Annotated[int | None, option("N", "Of the sampling; a new one each time if left out.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Let the model run its code.")] = False,
) -> None:
    """Print a model's answer to a prompt, which it is given as in training."""
    from truetune.cli.constraining import AnswerForm
    from truetune.cli.models import generating
    from truetune.cli.models.asking import Asking

    text = sys.stdin.read() if prompt == "-" else prompt
    asking = Asking(text or "", as_is, chat, system, tools, no_tools, like, image or ())
    form = AnswerForm.of(labels, json_schema)
    options = generating.GenerateOptions(
        model, asking, answer, form, max_new_tokens, temperature, seed, trust_remote_code
    )
    with interruptible():
        (generating.converse if text is None else generating.generate)(options)


@app.command()
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run, an adapter or a model: a folder or a hub id.")],
    port: Annotated[int, option("N", "Where it listens.", min=0, max=65535)] = 8000,
    host: Annotated[str, option("ADDRESS", "Any but loopback needs a key in TRUETUNE_SERVE_API_KEY.")] = "127.0.0.1",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Let the model run its code.")] = False,
) -> None:
    """Answer OpenAI's API with a model, for trying it and for light loads."""
    from truetune.cli.serving.listening import serve_model

    serve_model(model, host, port, trust_remote_code)


@app.command()
def push(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run, its adapter/ or gguf/, or a merged model.")],
    repo: Annotated[str, typer.Argument(metavar="REPO", help="Such as owner/name. It is made if it isn't there.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone see it.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that is already there.")] = False,
) -> None:
    """Upload a model with its card to the Hugging Face hub, in private."""
    from truetune.cli.models.pushing import push_model

    with interruptible():
        push_model(model, repo, public, overwrite)


@app.command()
def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A run, an adapter or a model: a folder or a hub id.")],
    gguf: Annotated[str | None, option("FILE", "Write the model here, with a Modelfile beside it.")] = None,
    chat_template: Annotated[
        str | None, option("FILE", "Write the template here that makes vLLM ask the model as it was trained.")
    ] = None,
    type: Annotated[
        str, option("T", "f32, f16, bf16 or q8_0; with llama.cpp installed, q6_k, q5_k_m, q4_k_m or q4_0.")
    ] = "q8_0",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the file and its Modelfile, if they hold something else.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="As --overwrite, but never replace a Modelfile.")] = False,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Let the model run its code.")] = False,
) -> None:
    """Write a model for llama.cpp and Ollama, or its chat template for vLLM."""
    from truetune.cli.models.exporting import export_model
    from truetune.cli.models.exporting_template import export_template

    if not (gguf or chat_template):
        raise InputError("There is no file to write. Pass --gguf FILE or --chat-template FILE.")
    with interruptible():
        if chat_template:
            export_template(model, chat_template, overwrite, trust_remote_code)
        if gguf:
            export_model(model, gguf, type.lower(), overwrite, force, trust_remote_code)


@app.command("eval")
def eval_(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Runs, adapters, folders or hub ids.")],
    data: Annotated[str, option("MANIFEST", "The rows. It needs no pin, and may be a held-out split.")],
    keep_seen: Annotated[
        bool, typer.Option("--keep-seen", help="Score the rows whose prompt a run was trained on, too.")
    ] = False,
    metric: Annotated[
        list[str] | None,
        option(
            "M", "Such as exact_match, number, math, f1, json, tool_call, judge, file.py:function or a reward model."
        ),
    ] = None,
    answer: Annotated[str | None, option("RE", "Its last match stands for an answer, and for a reference.")] = None,
    lower_is_better: Annotated[list[str] | None, option("NAME", "One of your own metrics that is an error.")] = None,
    higher_is_better: Annotated[list[str] | None, option("NAME", "One that is a score.")] = None,
    timeout: Timeout = 60,
    judge_model: JudgeModel = None,
    judge_url: JudgeUrl = None,
    rubric: Rubric = None,
    max_new_tokens: Annotated[int | None, option("N", "By default, from the longest reference.", min=1)] = None,
    labels: Labels = None,
    json_schema: JsonSchema = None,
    tool: Tools = None,
    env: Env = None,
    max_turns: MaxTurns = None,
    sampler_url: SamplerUrl = None,
    output: Annotated[str | None, option("FILE", "Gets a line of JSON for each model and row.")] = None,
    report: Annotated[str | None, option("FILE", "Gets an HTML page on each model's wrong answers.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file that holds something else.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    chat_template: Annotated[str | None, option("T", "chatml, plain or a .jinja file, for every model.")] = None,
    workers: Annotated[int | None, option("N", "Threads here, or workers on a cluster.", min=1)] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Let models run their code.")] = False,
) -> None:
    """Score models on a manifest, and say whether they differ by more than noise.

    It runs on the cluster that RAY_ADDRESS names, or else here with no Ray. A run's figures go to that run in MLflow.
    """
    from truetune.cli.constraining import AnswerForm
    from truetune.cli.episodes import Acting
    from truetune.cli.models.evaluating import EvalOptions, evaluate

    settings, directions = (
        scoring_of(metric or [], timeout, judge_model, judge_url, rubric),
        (lower_is_better or [], higher_is_better or []),
    )
    scoring, results = (
        (
            metric or [],
            answer,
            settings,
            *directions,
            max_new_tokens,
            AnswerForm.of(labels, json_schema),
            Acting(tool, env, max_turns, sampler_url),
        ),
        (output, report, overwrite, as_json),
    )
    with interruptible():
        evaluate(EvalOptions(models, data, keep_seen, *scoring, *results, chat_template, workers, trust_remote_code))
