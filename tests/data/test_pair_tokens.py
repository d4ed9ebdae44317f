"""`data.pair_tokens`: a pair has in training the tokens that it will have in use."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests import sessions, tiny
from truetune.job.file import load_job


@pytest.fixture
def base(tmp_path):
    """With BOS, and SentencePiece's space before every text."""
    pieces = ["</s>", "<s>", "\0", "▁", "1", "2", "+", "="]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(split=False), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(tiny.save_model(tmp_path / "base"))
    return tmp_path / "base", tokenizer


def test_whole_pairs_are_the_texts_tokens_by_default(tmp_path, base):
    job, tokenizer = tiny.write_job(tmp_path, base[0], [tiny.row("a", "1+1=", "2")]), base[1]
    [apart] = sessions.examples(sessions.plan(job, "data.pair_tokens=apart"))
    [whole] = sessions.examples(sessions.plan(job))
    assert "".join(tokenizer.convert_ids_to_tokens(apart.tokens)) == "▁1+1=▁2</s>"
    assert whole.tokens.tolist() == tokenizer.encode("1+1=2</s>")
    assert tokenizer.convert_ids_to_tokens(whole.targets) == ["2", "</s>"]


def test_import_writes_it_and_keeps_its_template(cli, base):
    Path("sums.csv").write_text("sum,result\n1+1,2\n")
    options = ["--prompt", r"{sum}=\n", "--target", "result", "--output", "t.jsonl", "--job", "job.yaml"]
    assert cli("data", "import", "sums.csv", *options, "--model", base[0]).returncode == 0
    data = load_job(Path("job.yaml")).data
    assert (data.pair_tokens, data.prompt_template) == ("whole", "{sum}=\n")
