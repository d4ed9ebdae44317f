"""The trainers in a plain process, against a plain loop over large batches."""

import math
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests import plain
from tests.api.modules import VOCABULARY, Bigram, Masked, Tupled, pairs, weights
from truetune import DistillationTrainer, InputError, LanguageModelTrainer, TruetuneError

SETTINGS = {"epochs": 2, "learning_rate": 0.05}
X, Y = pairs(1)[0]


def joined(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def cross_entropy(model, batches):
    x, y = joined(batches)
    return F.cross_entropy(model.layers(x).flatten(0, 1), y.flatten()), {}


def assert_follows(trainer, reference, expected):
    for step, wanted in zip(trainer.history, expected, strict=True):
        assert {name: step[name] for name in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(weights(trainer.model), weights(reference), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [Bigram, Tupled, Masked])
@pytest.mark.parametrize("group", [1, 3, 10])
def test_accumulation_equals_one_large_batch_with_a_short_last_group(kind, group):
    trainer, reference = LanguageModelTrainer(kind(), gradient_accumulation_steps=group, **SETTINGS), kind()
    trainer.train(pairs(7))
    assert_follows(trainer, reference, plain.train(reference, pairs(7), group, **SETTINGS, loss_of=cross_entropy))


def test_batches_with_nothing_supervised_lose_no_update():
    batches, empty = pairs(3), (X, torch.full_like(Y, -100))
    loader = [batches[0], empty, empty, batches[1], empty, empty, batches[2], empty, empty, empty]
    settings = SETTINGS | {"lr_scheduler": "constant", "warmup_steps": 0}
    trainer, reference = LanguageModelTrainer(Bigram(), gradient_accumulation_steps=2, **settings), Bigram()
    summary = trainer.train(loader, [empty, *batches])
    assert_follows(trainer, reference, plain.train(reference, batches, 1, **settings, loss_of=cross_entropy))
    assert [epoch["epoch"] for epoch in summary["epochs"]] == [1, 2]


def test_the_summary_and_the_printed_lines(capsys):
    model, val = Bigram(dropout=0.5), pairs(3, seed=1)
    before = cross_entropy(model.eval(), val)[0].item()
    loader = DataLoader(TensorDataset(*joined(pairs(5))), batch_size=4, shuffle=True)
    summary = LanguageModelTrainer(model, device="cpu", **SETTINGS).train(loader, val, verbose=True)
    x, y = joined(val)
    after, accuracy = cross_entropy(model.eval(), val)[0].item(), (model(x).argmax(-1) == y)[y >= 0].double().mean()
    assert summary["initial_val"]["loss"] == pytest.approx(before)
    assert summary["final_val"] == pytest.approx(
        {"loss": after, "perplexity": math.exp(after), "accuracy": accuracy.item()}
    )
    assert (summary["total_steps"], summary["val_examples"], summary["validated_on"]) == (8, 9, "val_loader")
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("epoch 1: train_loss ")
    assert f"val_loss {after:.4f}" in second


def test_with_no_val_loader_the_first_64_rows_stand_in():
    batches = pairs(30)
    summary = LanguageModelTrainer(Bigram(), max_steps=1).train(batches)
    expected, _ = cross_entropy(Bigram(), [[part[:64] for part in joined(batches)]])
    assert summary["initial_val"]["loss"] == pytest.approx(expected.item())
    assert summary["validated_on"] == "a sample of 64 train rows (no val_loader)"


def first_loss(model, batch, **options):
    return LanguageModelTrainer(model, **options).train([batch])["initial_val"]["loss"]


def test_the_pad_token_never_counts_where_one_is_given():
    padded = (X, Y.masked_fill(Y < 0, 0))
    expected = first_loss(Bigram(), (X, Y.masked_fill(Y == 0, -100)))
    assert first_loss(Bigram(), padded, pad_token_id=0) == expected != first_loss(Bigram(), padded)


def test_a_mask_reaches_only_a_model_that_takes_one():
    batch = (X, Y, torch.zeros_like(X))
    assert first_loss(Masked(), batch) == pytest.approx(math.log(VOCABULARY))
    assert first_loss(Bigram(), batch) == first_loss(Masked(), (X, Y)) != first_loss(Masked(), batch)


def test_a_loader_with_no_length_and_max_steps_over_several_epochs():
    class Stream:
        def __iter__(self):
            return iter(pairs(3))

    models = [Bigram(), Bigram()]
    for model, loader in zip(models, (Stream(), pairs(3)), strict=True):
        LanguageModelTrainer(model, **SETTINGS).train(loader)
    assert torch.equal(*map(weights, models))
    summary = LanguageModelTrainer(Bigram(), max_steps=7).train(Stream())
    assert (summary["total_steps"], len(summary["epochs"])) == (7, 3)


@pytest.mark.parametrize(("dtype", "trained_in"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)])
def test_weights_are_trained_in_fp32_or_better(dtype, trained_in):
    model = Bigram().to(dtype)
    assert LanguageModelTrainer(model, **SETTINGS).train(pairs(4))["loss_improved"]
    assert weights(model).dtype == trained_in
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("sizes", [(23, 23), (30, 23), (23, 30)])
def test_distillation_follows_the_plain_loop_and_leaves_the_teacher_alone(sizes):
    student, reference = Tupled(vocabulary=sizes[0]), Bigram(vocabulary=sizes[0])
    teacher = Masked(16, sizes[1], dropout=0.5, seed=1)
    before = weights(teacher)
    trainer = DistillationTrainer(student, teacher, temperature=3, alpha=0.4, gradient_accumulation_steps=2, **SETTINGS)
    summary = trainer.train(pairs(5), pairs(2, seed=1))

    def loss_of(model, batches):
        x, y = joined(batches)
        return plain.distil(model(x)[y >= 0], teacher.layers(x)[y >= 0].detach(), y[y >= 0], 3, 0.4)

    assert torch.equal(weights(teacher), before)
    assert all(weight.grad is None for weight in teacher.parameters())
    teacher.eval()
    assert_follows(trainer, reference, plain.train(reference, pairs(5), 2, **SETTINGS, loss_of=loss_of))
    for name, model in (("loss", student), ("teacher_loss", teacher)):
        assert summary["final_val"][name] == pytest.approx(cross_entropy(model, pairs(2, seed=1))[0].item())


@pytest.mark.parametrize(
    ("options", "loader", "message"),
    [
        ({"lr": 1}, [], "Did you mean learning_rate?"),
        ({"epochs": 0}, [], "epochs is 0, but it must be greater than or equal to 1"),
        ({"batch_size": 4}, [], "The loader decides that"),
        ({"gradient_accumulation_steps": 0}, [], "Make it 1 or more"),
        ({"device": "cuda:99"}, [], "which torch doesn't find"),
        ({}, [], "train_loader: it has no batch with a label that counts"),
        ({}, iter([(X, Y)]), "can't be read more than once"),
        ({}, [(X, Y), X], "train_loader batch 2: it is a Tensor that isn't a batch"),
        ({}, [(X, Y[:, 1:])], "its parts are (3, 6), (3, 5)"),
        ({}, [(X, Y.float())], "its labels are torch.float32"),
        ({}, [(X, torch.full_like(Y, -1))], "a label is -1, but the model's logits are for 0 to 22"),
    ],
)
def test_mistakes_are_refused(options, loader, message):
    with pytest.raises(InputError) as refusal:
        LanguageModelTrainer(Bigram(), **options).train(loader)
    assert message in str(refusal.value)


def test_a_model_that_gives_only_its_last_logits_or_teaches_itself_is_refused():
    model = Bigram()
    with pytest.raises(InputError, match="shares weights"):
        DistillationTrainer(model, model)
    model.register_forward_hook(lambda _, __, logits: logits[:, -1:])
    with pytest.raises(InputError, match=r"the model gave the shape \(3, 1, 23\)"):
        LanguageModelTrainer(model).train([(X, Y)])


def test_a_nan_names_its_batch_and_never_reaches_the_weights():
    model, before = Bigram(), weights(Bigram())
    model.register_forward_hook(lambda _, inputs, logits: logits * torch.nan if len(inputs[0]) == 1 else logits)
    with pytest.raises(TruetuneError, match=r'Step 1: a loss is NaN.* "train_loader batch 2"\.'):
        LanguageModelTrainer(model, gradient_accumulation_steps=2).train([(X, Y), (X[:1], X[:1])], [(X, Y)])
    assert torch.equal(weights(model), before)


def test_the_api_needs_neither_ray_nor_mlflow():
    program = "import sys; sys.modules.update(ray=None, mlflow=None); from truetune import *; print(collate.__name__)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "collate\n"


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_random_state_is_left_as_it_was(fails):
    trainer = LanguageModelTrainer(Bigram(dropout=0.5), **SETTINGS)
    loader = DataLoader(TensorDataset(*joined(pairs(5))), batch_size=4, shuffle=True)
    before = torch.manual_seed(7).get_state()
    with pytest.raises(InputError) if fails else nullcontext():
        trainer.train([(X, Y), (X, Y + 99)] if fails else loader, [(X, Y)])
    assert torch.equal(torch.get_rng_state(), before)
