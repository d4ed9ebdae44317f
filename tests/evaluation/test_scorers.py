"""How scorers are found and called: the user's functions, in processes of their own and within a time limit."""

import json
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests import chat_shapes, sessions, tiny
from tests.commands import TRUETUNE, wait_for
from truetune.errors import InputError, Stopped
from truetune.evaluation.scoring.attempt import Attempt
from truetune.evaluation.scoring.scorers import Scorers
from truetune.job.schema import Scoring
from truetune.model.sampling.contract import Answer


def scorers_of(metrics, pattern=None, **settings):
    return Scorers.of(metrics, pattern, ("eval.metrics", "eval.answer"), Scoring(**settings))


def attempt(answer="answer", reference="reference", name="r7"):
    return Attempt(name, "asked", answer, reference, {"level": 3}, written=answer)


def values(scorers, *groups):
    return [[score.value for score in row.values()] for group in scorers.score(groups) for row in group]


def scores(metrics, answer, reference, pattern=None):
    (scorers := scorers_of(metrics, pattern)).check([attempt(reference, reference)])
    return values(scorers, [attempt(answer, reference)])[0]


def own(source, **settings):
    Path("m.py").write_text(source)
    return scorers_of(["m.py:f"], **settings)


def is_alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_a_patterns_last_match_stands_for_both_sides_and_a_bare_reference_for_itself():
    assert scores(["exact_match"], "A: x, A: y.", "So A: y", r"A: (\w)") == [1]
    assert scores(["exact_match"], "1 then 22", "22!", r"\d+") == [1]
    assert scores(["exact_match"], "y", "A: y", r"A: (\w)") == [0]
    assert scores(["number"], r"\boxed{17} crates over 3 days.", "17", r"\\boxed\{([^{}]+)\}") == [1]
    with pytest.raises(InputError, match='finds nothing in the reference of the row "r7"'):
        scores(["number"], "4", "2 + 2\n#### 4", "==== (.+)")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(*, prompt, answer, metadata, **_): return len(prompt + answer) * metadata['level']", 33),
        ("def f(answer): return len(answer)", 6),
        ("def f(messages): return [each['role'] for each in messages] == ['user', 'assistant']", 1),
        ("import asyncio\nasync def f(reference):\n    await asyncio.sleep(0)\n    return len(reference)", 9),
        (
            "from signal import *\ndef f(answer):\n    signal(SIGALRM, print), alarm(9)\n    return alarm(0)",
            9,
        ),
        ("import numpy\ndef f(answer): return numpy.bool_(True)", 1),
    ],
)
def test_a_function_gets_the_keywords_that_it_names(source, expected):
    assert values(own(source), [attempt()]) == [[expected]]


def test_trls_form_gets_a_prompts_answers_together_and_may_give_none():
    scorers = own(
        "def f(prompts, completions, level, **kwargs):\n"
        "    texts = [each if isinstance(each, str) else each[0]['content'] for each in completions]\n"
        "    is_chat = isinstance(prompts[0], list)\n"
        "    return [None if text == 'x' else len(texts) * n + is_chat for text, n in zip(texts, level)]"
    )
    chat = replace(attempt(), context=[chat_shapes.user("a")])
    assert values(scorers, [attempt(), attempt("x")], [chat]) == [[6], [None], [4]]
    assert values(own("def f(completion_ids, **_): return map(len, completion_ids)"), [attempt()]) == [[0]]
    with pytest.raises(InputError, match="import the rows with --keep solution"):
        values(own("def f(completions, solution): pass"), [attempt()])


@pytest.mark.parametrize(
    ("metrics", "pattern", "source", "cause"),
    [
        (["exact"], None, "", "Did you mean exact_match"),
        (["f1", "f1"], None, "", "two metrics are named f1"),
        (["f1"], "(", "", "isn't a regular expression"),
        (["number"], None, "", 'needs a number, but the reference of the row "r7"'),
        (["no.py:f"], None, "", "no.py can't be read"),
        (["m.py:loss_free"], None, "", "can't be a metric's name"),  # val_loss_free would be a val manifest's loss
        (["m.py:loss"], None, "", "can't be a metric's name"),
        (["m.py:f"], None, "def g(): ...", "has no function f"),
        (["m.py:f"], None, "\nimport not_there", "ModuleNotFoundError at line 2"),
        (
            ["m.py:f"],
            None,
            "def f(response): ...",
            "names response, which it can't be given. It may name any of prompt",
        ),
        (["m.py:f"], None, "def f(**_):\n    return 1 / 0", 'on the row "r7", raised ZeroDivisionError at line 2'),
        (["m.py:f"], None, "def f(**_): return float('nan')", 'on the row "r7", returned NaN'),
        (["m.py:f"], None, "def f(**_): return None", "returned null"),
        (["m.py:f"], None, "def f(**_): return 10**5000", "returned a number beyond 1e+100"),
        (["m.py:f"], None, "def f(**_): raise SystemExit", "raised SystemExit"),
        (["m.py:f"], None, "import os\ndef f(**_): os._exit(3)", "ended its process, with the status 3"),
        (["m.py:f"], None, "def f(completions): return [1, 2]", "one number for each completion"),
    ],
)
def test_refusals(metrics, pattern, source, cause):
    Path("m.py").write_text(source)
    with pytest.raises(InputError) as refusal:
        scores(metrics, "answer", "reference", pattern)
    assert cause in str(refusal.value)


HANGS = """
import os, pathlib, re, subprocess
def f(answer):
    if answer != "reference":
        pathlib.Path("pids").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
        re.match("(a+)+$", "a" * 99 + "b")
    return 1
"""


def wait_until_they_are_gone():
    pids = list(map(int, Path("pids").read_text().split()))
    wait_for(lambda: not any(map(is_alive, pids)), "the scorer and its child to end")


def test_one_that_hangs_is_killed_with_its_children_and_the_next_call_works():
    scorers = own(HANGS, timeout_seconds=2)
    with pytest.raises(InputError, match=r'm\.py:f, on the row "r7", took over 2 s'):
        scorers.score([[attempt()]])
    wait_until_they_are_gone()
    assert values(scorers, [attempt("reference")]) == [[1]]


def test_a_slow_pattern_has_the_limit_too():
    with pytest.raises(InputError, match=r"eval\.answer: .* took over 0\.5 s"):
        scorers_of(["f1"], "(a+)+$", timeout_seconds=0.5).score([[attempt("a" * 99 + "b")]])


def test_a_request_to_stop_does_not_wait_for_the_limit():
    scorers = own(HANGS, timeout_seconds=80_000)
    with pytest.raises(Stopped):
        replace(scorers, place=replace(scorers.place, should_stop=Path("pids").exists)).score([[attempt()]])
    wait_until_they_are_gone()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_signal_ends_eval_and_its_hanging_scorer(llama, number):
    Path("m.py").write_text(HANGS)
    tiny.write_manifest(Path("rows.jsonl"), [tiny.row("a", target="reference")])
    flags = ["--data", "rows.jsonl", "--metric", "m.py:f", "--timeout", "80000"]
    with subprocess.Popen([*TRUETUNE, "eval", llama, *flags], stderr=subprocess.PIPE, text=True) as command:
        wait_for(lambda: command.poll() is not None or Path("pids").exists(), "the scorer")
        command.send_signal(number)
        assert number == signal.SIGKILL or command.stderr.read().endswith("Interrupted.\n")
    wait_until_they_are_gone()


def test_slow_calls_run_side_by_side():
    """Each call waits for all the others to have begun."""
    source = "import glob, time\ndef f(answer):\n    open(f'began-{answer}', 'w').close()\n"
    source += "    while len(glob.glob('began-*')) < 4:\n        time.sleep(0.01)\n    return int(answer)"
    assert values(own(source), *([attempt(str(n))] for n in range(4))) == [[0], [1], [2], [3]]


def test_a_process_that_is_killed_from_outside_is_replaced_once():
    source = "import os\ndef f(answer):\n    if answer == 'always' or not os.path.exists('killed'):\n"
    scorers = own(source + "        open('killed', 'w').close()\n        os.kill(os.getpid(), 9)\n    return 1")
    assert values(scorers, [attempt()]) == [[1]]
    with pytest.raises(InputError, match="ended its process, with the status -9"):
        scorers.score([[attempt("always")]])


def test_what_a_scorer_or_its_child_prints_stays_out_of_the_results(capfd):
    assert values(own("import os\ndef f(answer):\n    print('a')\n    return os.system('echo b')"), [attempt()]) == [
        [0]
    ]
    printed = capfd.readouterr()
    assert printed.out == "" and sorted(printed.err.split()) == ["a", "b"]


def test_a_format_reward_sees_the_reasoning(tmp_path):
    Path("m.py").write_text(
        "import re\nFORM = re.compile(r'<think>.+<\\/think>', re.S)\n"
        "def by_tag(prompt, answer, reference, metadata): return '</think>' in answer\n"
        "def by_pattern(answer): return bool(FORM.match(answer))\n"
        "def by_keyword(reasoning): return reasoning == 'a dog'\n"
        "def by_trl(completions): return ['</think>' in each[0]['content'] for each in completions]\n"
        "def plain(answer): return answer.strip() == 'cat'\n"
    )
    chat_shapes.tokenizer(chat_shapes.QWEN).save_pretrained(base := tiny.save_model(tmp_path / "base", vocab_size=340))
    names = [f"m.py:{name}" for name in ("by_tag", "by_pattern", "by_keyword", "by_trl", "plain")]
    row = chat_shapes.row("a", chat_shapes.user("a"), chat_shapes.assistant("cat"))
    tasks = sessions.plan(tiny.write_job(tmp_path, base, [row], eval={"metrics": names})).data.tasks
    answers = tasks.task.tokenizer.encode(["<think>\na dog\n</think>\n\ncat<|im_end|>", "<think>\na dog, or"])
    [rows] = tasks.task.judged(tasks.questions, [list(map(Answer, answers))])
    closed, unclosed = (list(each["scores"].values()) for each in rows)
    assert (closed, unclosed) == ([1] * 5, [0] * 5), json.dumps(answers)
