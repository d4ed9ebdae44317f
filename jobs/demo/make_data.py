"""Generates the demo's task: a booking in a sentence, into JSON. Every name in it is made up."""

import csv
import io
import json
import random
from pathlib import Path

NAMES = {
    # With few names, the model would learn them by heart and not learn to copy.
    "train": [
        start + end
        for start in "Am Bel Cor Dan El Far Gor Han Iv Jul Kar Len Mat Nor Om Pal Rin Sel Tom Val Wil Zar".split()
        for end in "a ek ia in is o on ette".split()
    ],
    "val": "Quinn Rosa Sven Tariq Uma Viktor".split(),
}
CITIES = {
    "train": (
        "Lisbon Oslo Nairobi Lima Hanoi Dublin Cairo Perth Quito Riga Seoul Tunis Paris Rome Berlin London Tokyo "
        "Boston Sydney Athens Prague Warsaw Toronto Mumbai Lagos Denver Geneva Manila Havana Naples"
    ).split(),
    "val": "Vienna Accra Osaka Bogota".split(),
}
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
NUMBERS = {2: "two", 3: "three", 4: "four", 5: "five", 6: "six", 7: "seven", 8: "eight"}
SENTENCES = [
    "{name} wants a table for {guests} in {city} on {day}.",
    "On {day}, {name} is taking a party of {guests} to dinner in {city}.",
    "Please book {guests} seats in {city} for {name} this {day}.",
    "We are {guests}, in {city} next {day}. The name is {name}.",
]
QUESTIONS = {"name": "Who is the booking for?", "city": "Which city is it in?", "day": "Which day is it on?"}
QUESTIONS |= {"guests": "How many people are coming?"}
ROWS = {"train": 240, "val": 16}


def manifest(split):
    draw = random.Random(split)
    lines = []
    for number in range(1, ROWS[split] + 1):
        booking = {
            "name": draw.choice(NAMES[split]),
            "city": draw.choice(CITIES[split]),
            "day": draw.choice(DAYS),
            "guests": draw.choice(list(NUMBERS)),
        }
        sentence = draw.choice(SENTENCES).format_map(booking | {"guests": NUMBERS[booking["guests"]]})
        row = {"schema_version": "barun-sft-example-v1", "id": f"{split}-{number}"}
        lines.append(json.dumps(row | {"prompt": f"{sentence}\nJSON:", "target": f" {json.dumps(booking)}"}) + "\n")
    return "".join(lines).encode()


def text_manifest(split):
    """The same sentences as plain text, forty to a document."""
    sentences = [json.loads(line)["prompt"].removesuffix("JSON:") for line in manifest(split).splitlines()]
    row = {"schema_version": "truetune-text-v1"}
    rows = (row | {"id": f"{split}-{n}", "text": "".join(sentences[n : n + 40])} for n in range(0, len(sentences), 40))
    return "".join(json.dumps(each) + "\n" for each in rows).encode()


def preference_manifest(split):
    """Each booking's JSON with its guests as a word is chosen, over the one that the demo taught."""
    lines = []
    for row in map(json.loads, manifest(split).splitlines()[:96]):
        booking = json.loads(row["target"])
        chosen = " " + json.dumps(booking | {"guests": NUMBERS[booking["guests"]]})
        pair = {"prompt": row["prompt"], "chosen": chosen, "rejected": row["target"]}
        lines.append(json.dumps({"schema_version": "truetune-preference-v1", "id": row["id"]} | pair) + "\n")
    return "".join(lines).encode()


def questions(split):
    """Yields an id, a sentence, a question on it and its answer: one for each train booking, and all for the others."""
    for number, row in enumerate(map(json.loads, manifest(split).splitlines())):
        booking = json.loads(row["target"])
        for field in QUESTIONS if split == "val" else [list(QUESTIONS)[number % len(QUESTIONS)]]:
            answer = NUMBERS.get(booking[field], booking[field])
            yield f"{row['id']}-{field}", row["prompt"].removesuffix("JSON:"), QUESTIONS[field], answer


def question_manifest(split):
    rows = []
    for name, sentence, question, answer in questions(split):
        messages = [{"role": "user", "content": sentence + question}, {"role": "assistant", "content": answer}]
        rows.append({"schema_version": "truetune-chat-v1", "id": name, "messages": messages})
    return "".join(json.dumps(each) + "\n" for each in rows).encode()


def prompt_manifest(split):
    """The same questions with no answers."""
    row = {"schema_version": "truetune-prompt-v1"}
    rows = (
        row | {"id": name, "prompt": [{"role": "user", "content": sentence + question}]}
        for name, sentence, question, _ in list(questions(split))[: ROWS[split]]
    )
    return "".join(json.dumps(each) + "\n" for each in rows).encode()


def short_answer_manifest(split):
    """The right answer in one word is chosen, over a sentence or over the answer to another question."""
    draw, asked, rows = random.Random(split), list(questions(split)), []
    for name, sentence, question, answer in asked:
        other = draw.choice([each[3] for each in asked if each[2] != question])
        words = sentence.split()
        rejected = draw.choice([other, f"It is {answer}.", " ".join(words[: draw.randint(3, len(words))])])
        pair = {"prompt": ("user", sentence + question), "chosen": ("assistant", answer)}
        pair |= {"rejected": ("assistant", rejected)}
        row = {"schema_version": "truetune-preference-v1", "id": name}
        rows.append(row | {key: [{"role": role, "content": text}] for key, (role, text) in pair.items()})
    return "".join(json.dumps(each) + "\n" for each in rows).encode()


def spreadsheet():
    """The train rows as a table, for the tutorial."""
    rows, text = map(json.loads, manifest("train").splitlines()), io.StringIO()
    cells = [(row["prompt"].removesuffix("\nJSON:"), row["target"].strip()) for row in rows]
    csv.writer(text, lineterminator="\n").writerows([("sentence", "booking"), *cells])
    return text.getvalue().encode()


if __name__ == "__main__":
    Path(__file__).with_name("bookings.csv").write_bytes(spreadsheet())
    for split in ROWS:
        Path(__file__).with_name(f"{split}.jsonl").write_bytes(manifest(split))
        Path(__file__).with_name(f"text-{split}.jsonl").write_bytes(text_manifest(split))
        Path(__file__).with_name(f"preference-{split}.jsonl").write_bytes(preference_manifest(split))
        Path(__file__).with_name(f"questions-{split}.jsonl").write_bytes(question_manifest(split))
        Path(__file__).with_name(f"short-{split}.jsonl").write_bytes(short_answer_manifest(split))
        Path(__file__).with_name(f"prompts-{split}.jsonl").write_bytes(prompt_manifest(split))
