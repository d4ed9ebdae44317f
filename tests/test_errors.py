import pickle

import pytest

from truetune.data.strict_json import RowError
from truetune.data.tokenize.chat_template import ChatTemplateError
from truetune.errors import InputError
from truetune.evaluation.scoring.attempt import ScorerError
from truetune.job.base_model import find_model
from truetune.job.schema import Source


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (InputError("All of it."), "All of it."),
        (InputError("it is empty", "Fill it in.", "a.jsonl"), "a.jsonl: it is empty. Fill it in."),
        (RowError("it is empty", "Fill it in."), "it is empty. Fill it in."),
        (RowError("it is empty", "Fill it in.").at("a.jsonl line 2"), "a.jsonl line 2: it is empty. Fill it in."),
        (ChatTemplateError("it drops {a}", "Set {setting}."), "it drops {a}. Set model.chat_template."),
        (ScorerError("It failed.", "pin"), "It failed."),
    ],
)
def test_an_error_keeps_its_message_and_its_fields_when_pickled(error, message):
    copy = pickle.loads(pickle.dumps(error))
    assert str(error) == str(copy) == message
    assert (type(copy), vars(copy)) == (type(error), vars(error))


def test_an_error_calls_a_models_name_what_the_user_called_it(tmp_path):
    with pytest.raises(InputError, match=r"^teacher\.name: the folder"):
        find_model(Source(name=str(tmp_path)), "teacher")
    with pytest.raises(InputError, match=r"^--base-model: the folder"):
        find_model(Source(name=str(tmp_path)), "base", name_setting="--base-model")
