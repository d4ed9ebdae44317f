"""Draws the pictures of jobs/images.yaml, and writes its manifests: python examples/draw_pictures.py

Each picture is one coloured shape. The questions ask for its colour, its shape, and the bin that it is sorted into by
a rule that no model can know beforehand. shuffled.jsonl has the validation rows with other rows' pictures.
"""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path("pictures")
SIDE = 64
COLOURS = {"red": (220, 30, 30), "green": (30, 160, 60), "blue": (40, 70, 220), "yellow": (235, 200, 20)}
BINS = {"red": "north", "green": "south", "blue": "east", "yellow": "west"}
SHAPES = {
    "circle": lambda x, y, r: x**2 + y**2 <= r**2,
    "square": lambda x, y, r: np.maximum(abs(x), abs(y)) <= r,
    "triangle": lambda x, y, r: (y <= r) & (2 * abs(x) <= y + r),
    "cross": lambda x, y, r: (3 * np.minimum(abs(x), abs(y)) <= r) & (np.maximum(abs(x), abs(y)) <= r),
}


def draw(name, colour, shape, chance):
    """Saves a picture, and returns its part of a message. BMP has the same bytes under any Pillow, so pins hold."""
    radius = chance.randint(10, 20)
    across, down = (np.arange(SIDE) - chance.randint(radius, SIDE - 1 - radius) for _ in range(2))
    pixels = np.full((SIDE, SIDE, 3), chance.randint(225, 255), np.uint8)
    pixels[SHAPES[shape](across[None, :], down[:, None], radius)] = COLOURS[colour]
    Image.fromarray(pixels).save(path := FOLDER / f"{name}.bmp")
    return {"type": "image", "path": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def write(name, pictures, facts):
    with (FOLDER / f"{name}.jsonl").open("w", newline="\n") as file:
        for number, (picture, (colour, shape)) in enumerate(zip(pictures, facts, strict=True)):
            answers = {"What colour is it?": colour, "What shape is it?": shape, "Which bin is it for?": BINS[colour]}
            for place, (question, answer) in enumerate(answers.items()):
                asked = {"role": "user", "content": [picture, {"type": "text", "text": question}]}
                row = {"schema_version": "truetune-chat-v1", "id": f"{name}-{number}-{place}"}
                print(json.dumps(row | {"messages": [asked, {"role": "assistant", "content": answer}]}), file=file)
    print(FOLDER / f"{name}.jsonl")


def main():
    FOLDER.mkdir(exist_ok=True)
    chance = random.Random(0)
    for name, copies in {"train": 4, "val": 2}.items():
        facts = [(colour, shape) for colour in COLOURS for shape in SHAPES] * copies
        pictures = [draw(f"{name}-{number}", *fact, chance) for number, fact in enumerate(facts)]
        write(name, pictures, facts)
    write("shuffled", chance.sample(pictures, len(pictures)), facts)


if __name__ == "__main__":
    main()
