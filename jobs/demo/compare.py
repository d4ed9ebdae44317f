"""Shows the base model and the demo's model on sentences that neither manifest holds."""

import json
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, logging

RUN = Path("runs/demo")
SENTENCES = [
    "Wanda wants a table for six in Helsinki on Friday.",
    "We are three, in Santiago next Sunday. The name is Yusuf.",
    "Zoe needs room for four people on Tuesday, somewhere in Madrid.",
]


def answers(name, revision=None):
    tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    model = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype="float32")
    for sentence in SENTENCES:
        prompt = tokenizer(f"{sentence}\nJSON:", add_special_tokens=False, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt.input_ids.shape[1] :]
        yield " ".join(tokenizer.decode(tokens, skip_special_tokens=True).split())


if __name__ == "__main__":
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    base = json.loads((RUN / "run.json").read_text())["job"]["model"]
    both = zip(SENTENCES, answers(base["name"], base["revision"]), answers(RUN / "model"), strict=True)
    for sentence, before, after in both:
        print(f"\n{sentence}\n  before: {before}\n  after:  {after}")
