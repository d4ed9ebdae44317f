import json

from transformers import GenerationConfig

from tests import bare, tiny
from truetune.export.trained import save_model


def test_a_generation_config_that_transformers_would_refuse_to_save_gains_its_stop(tmp_path):
    base = tiny.save_model(tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": 5, "temperature": 0.6}))
    engine = bare.engine(tiny.write_job(tmp_path, base, tiny.rows(4)))
    save_model(engine.trainer.loaded.model, engine.inputs.base, tmp_path / "saved")
    saved = GenerationConfig.from_pretrained(tmp_path / "saved")
    assert (saved.eos_token_id, saved.temperature) == ([5, 0], 0.6)
