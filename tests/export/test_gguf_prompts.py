"""An exported model is prompted and decoded as in training, in llama-server and by its Modelfile."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests import chat_shapes, llama_cpp, tiny
from tests.chat_shapes import assistant, user
from tests.export.test_gguf import export
from tests.prompted import KINDS, SYSTEM, TEMPLATE, TEXT, TOOLS, chats, earlier_release, save_base, train
from truetune.data.prompting import Prompting
from truetune.data.tokenize.chat_template import ChatTemplate
from truetune.export.gguf.modelfile import chat_prompt, modelfile, text_prompt

THINKS = chat_shapes.CHATML + "{{ '<think>\n\n</think>\n' if add_generation_prompt and IS_OFF }}"


def tokens_of(post, *messages, **request):
    prompt = post("apply-template", messages=list(messages), **request)["prompt"]
    return post("tokenize", content=prompt, add_special=True)["tokens"]


@llama_cpp.needed
@pytest.mark.parametrize("kind", KINDS)
def test_a_question_gets_the_tokens_of_training_and_a_greedy_answer(cli, prompted, kind):
    run = prompted(kind)
    with llama_cpp.serving(export(cli, run.folder / "adapter", "--type=f32"), 1024) as post:
        assert tokens_of(post, user(TEXT)) == run.prompt
        if kind != "apart":
            for space in ("", " \n"):
                assert tokens_of(post, user(TEMPLATE.replace("{text}", TEXT) + space)) == run.prompt
        if kind == "tools":
            assert tokens_of(post, {"role": "system", "content": SYSTEM}, user(TEXT), tools=TOOLS) == run.prompt
            none = {"chat_template_kwargs": {"no_tools": True}}
            prompt = post("apply-template", messages=[{"role": "system", "content": ""}, user(TEXT)], **none)["prompt"]
            assert prompt.startswith("<|im_start|>user")
        settings = post("completion", prompt=run.prompt, n_predict=1, grammar='root ::= "a"')["generation_settings"]
    assert (settings["temperature"], settings["repeat_penalty"]) == (0, 1)


@llama_cpp.needed
@pytest.mark.parametrize("template", ["chatml", "plain"])
def test_a_tool_call_comes_back_as_one(cli, tmp_path, template):
    calling, result = assistant(tool_calls=[chat_shapes.CALL]), {"role": "tool", "content": "up", "tool_call_id": "a"}
    rows = chats([TEXT], "Fly.", calling, tools=TOOLS)
    base, settings = save_base(tmp_path / "base", spread=0.02), {"epochs": 60, "learning_rate": 0.01}
    run = train(tmp_path, base, rows, f"model.chat_template={template}", train=settings)
    with llama_cpp.serving(export(cli, run.folder, "--type=f32"), 1024) as post:
        assert tokens_of(post, user(TEXT), tools=TOOLS) == run.prompt
        answer = post("v1/chat/completions", messages=[user(TEXT)], tools=TOOLS, max_tokens=100)
        later = tokens_of(post, user(TEXT), calling, result, tools=TOOLS)
    [choice] = answer["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("fly", {"height": 3})
    assert (choice["finish_reason"], answer["usage"]["prompt_tokens"]) == ("tool_calls", len(run.prompt))
    history = [*rows[0]["messages"][:2], assistant("", tool_calls=[{"function": chat_shapes.FUNCTION}]), result]
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    assert later == tokenizer.apply_chat_template(history, TOOLS, add_generation_prompt=True).input_ids


@llama_cpp.needed
def test_the_template_of_an_earlier_release_takes_tools(cli):
    run = earlier_release("chat")
    expected = AutoTokenizer.from_pretrained(run / "model").apply_chat_template(
        [user(TEXT)], TOOLS, add_generation_prompt=True
    )
    with llama_cpp.serving(export(cli, run), 1024) as post:
        assert tokens_of(post, user(TEXT), tools=TOOLS) == expected.input_ids


@llama_cpp.needed
@pytest.mark.parametrize(
    ("is_off", "overrides"),
    [
        ("enable_thinking is false", ["model.chat_template_kwargs={enable_thinking: false}"]),
        ("not enable_thinking", []),
    ],
)
def test_the_server_does_not_turn_thinking_on(cli, tmp_path, is_off, overrides):
    thought = "{{ '<think>\n' + (m.reasoning_content or '') + '\n</think>\n' if m.role == 'assistant' }}"
    template = THINKS.replace("IS_OFF", is_off).replace("+ m.content + ", f"}}}}{thought}{{{{ m.content + ")
    run = train(tmp_path, save_base(tmp_path / "base", template), chats([TEXT], None), *overrides)
    with llama_cpp.serving(export(cli, run.folder)) as post:
        assert post("apply-template", messages=[user(TEXT)])["prompt"].endswith("</think>\n")
        assert tokens_of(post, user(TEXT)) == run.prompt


def test_the_modelfile_has_the_prompting(cli, prompted):
    export(cli, prompted("tools").folder)
    written = Path("out/Modelfile").read_text()
    assert "PARAMETER temperature 0\nPARAMETER repeat_penalty 1\n" in written
    assert r'{{ "Say {\x22in\x22: \x22é\x22} \\boxed{it} {{ 1 }}: " }}{{ .Content }}{{ "\nA:" }}' in written
    assert r"<|im_start|>tools\n{\x22name\x22: \x22fly\x22" in written
    assert r"<|im_start|>system\nBe \x22brief\x22 {{ 7 * 7 }} {% x %} ``` \\n é\r\n\x22\x22\x22<|im_end|>" in written
    assert written.count('"""') == 2  # this system prompt can't be a SYSTEM line
    template = ChatTemplate.of(chat_shapes.tokenizer(chat_shapes.CHATML))
    asked = chat_prompt(template, Prompting(chat=True, system='Be\n"brief".'), "")
    assert '\nSYSTEM """Be\n"brief"."""\n' in modelfile("a.gguf", asked, [])
    of_pairs = text_prompt(Prompting(chat=False, prompt_template="Q: {q}"))
    assert of_pairs.template.endswith('{{ else }}{{ "Q: " }}{{ .Prompt }}{{ end }}')


def test_a_template_that_ollama_cannot_follow_for_long_gets_one_exact_turn(cli):
    numbered = "{% for m in messages %}{{ loop.index }}:{{ m.content + eos_token }}{% endfor %}"
    chat_shapes.tokenizer(numbered).save_pretrained(folder := tiny.save_model(Path("model"), vocab_size=340))
    assert "only the latest question" in cli("export", folder, "--gguf=model.gguf").stderr
    assert '{{ else }}{{ "1:" }}{{ end }}' in Path("Modelfile").read_text()
