"""Adds `serving.py` to a model that MLflow has packaged, with all that it must know to prompt as training did."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from truetune.data.prompting import Prompting
from truetune.data.tokenize.chat_template import ChatTemplate
from truetune.data.tokenize.loading import load_tokenizer, stop_ids
from truetune.data.tokenize.served_template import served_templates, text_bos, text_template
from truetune.evaluation.call_probes import call_syntax
from truetune.export.assets import GENERATION, ModelAssets, own_stops, with_prompting
from truetune.job.model_files import ModelFiles
from truetune.job.model_head import saved_head

SETTINGS = "serving.json"  # serving.py has this name too
# serving.py, and every module of ours that it imports. A server needn't have Truetune installed.
MODULES = ["tracking.serving", "errors", "data.strict_json", "data.images.pixels", "data.images.processor"]
MODULES += ["evaluation.scoring.call_syntax", "evaluation.scoring.literals", "evaluation.scoring.messages"]


def add_serving(packaged: Path, prompting: Prompting | None) -> None:
    """Has the `pyfunc` flavor answer texts and chats through `serving.py`. A model from no run has no `prompting`."""
    from mlflow.models import Model

    folder = packaged / "model"
    if prompting:  # the folder of an earlier release's run lacks it
        assets = with_prompting(ModelAssets.of(folder, [GENERATION]), prompting)
        # Unless it is told not to, the pipeline that the `transformers` flavor loads samples.
        assets = assets.with_json(GENERATION, assets.read(GENERATION) | {"do_sample": False})
        ModelAssets(texts=assets.texts).write(folder)
    (packaged / SETTINGS).write_text(json.dumps(_settings(folder, prompting), indent=2))
    loader = _copy_code(packaged / "code")
    model = Model.from_dict(YAML(typ="safe").load(packaged / "MLmodel"))  # its own `load` takes a path for a URI
    model.flavors["python_function"].update(loader_module=loader, code="code")
    model.flavors["transformers"]["source_model_name"] = folder.name  # and not a path of this machine
    model.save(str(packaged / "MLmodel"))


def _copy_code(folder: Path) -> str:
    """Copies MODULES into a package of their own, and returns the name of serving.py in it."""
    files = {name: Path(*name.split(".")).with_suffix(".py") for name in MODULES}
    sources = {name: (Path(__file__).parents[1] / file).read_text("utf-8") for name, file in files.items()}
    # Python imports a name once, and one process may load the models of several releases.
    package = f"truetune_serving_{hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:8]}"
    for name, file in files.items():
        (path := folder / package / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(sources[name].replace("from truetune.", f"from {package}."), "utf-8")
    return f"{package}.{MODULES[0]}"


def _settings(folder: Path, prompting: Prompting | None) -> dict[str, Any]:
    files = ModelFiles(folder.name, None, folder)
    tokenizer = load_tokenizer(files)
    template = ChatTemplate.of(tokenizer)
    bos = text_bos(tokenizer, prompting)
    return {
        "chat": bool(prompting and prompting.chat),
        "head": bool(saved_head(folder)),
        "stop_token": prompting and prompting.stop_token,
        "images": bool(prompting and prompting.images),
        "bos": bos,
        "text_template": text_template(prompting, bos),
        "chat_templates": served_templates(template, prompting, bos),
        "dialect": asdict(template.dialect) if template else None,
        "calls": syntax.as_json() if template and (syntax := call_syntax(template)) else None,
        "tools": prompting and prompting.tools,
        "stops": list(dict.fromkeys([*stop_ids(tokenizer), *own_stops(files)])),
    }
