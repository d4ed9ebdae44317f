"""The peak memory of a whole `truetune train`, the tower's pass included, as the number of images grows.

python -m benchmarks.image_memory [COUNT...]

The model has one thin layer in its tower and one in its text, so that it is quick. But each image has SmolVLM-256M's
64 tokens of 576 numbers, so whatever held them would grow as it does there.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import transformers

from benchmarks.tables import row, table
from tests import pictures, tiny

MOST_GROWTH = 0.1
SIDE, WIDTH, TOKENS = 64, 576, 64


def save_model(folder):
    config = transformers.AutoConfig.from_pretrained(pictures.save_model(folder, "smolvlm"))
    config.text_config.update({"hidden_size": WIDTH, "num_hidden_layers": 1})
    config.vision_config.update({"image_size": SIDE, "num_hidden_layers": 1})
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    (folder / "processor_config.json").write_text(
        f'{{"processor_class": "SmolVLMProcessor", "image_seq_len": {TOKENS}}}'
    )
    return folder


def held_bytes(process):
    """Returns the memory of a process and its descendants, with each shared page counted once."""
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def measure(count):
    """Returns the peak bytes of memory, and the bytes of the image cache."""
    answer = {"role": "assistant", "content": "a cat"}
    rows = [tiny.chat_row(str(n), pictures.asked("the", n), answer) for n in range(count + 1)]
    train = {"batch_size": 50, "epochs": 1, "samples": 0}
    job = tiny.write_job(Path(), save_model(Path("model")), rows[1:], rows[:1], lora={}, train=train)
    sizes = f"{{do_image_splitting: false, size: {{longest_edge: {SIDE}}}, max_image_size: {{longest_edge: {SIDE}}}}}"
    command = [sys.executable, "-m", "truetune", "train", job, f"model.processor_kwargs={sizes}", "cluster.workers=2"]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, held_bytes(process))
            time.sleep(1)
    if not any(Path().glob("runs/*/summary.json")):
        sys.exit("The run failed.")
    return peak, sum(path.stat().st_size for path in Path("runs/image-cache").rglob("*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[1000, 10000])
    found = {}
    for count in parser.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            found[count] = measure(count)
    table("images", "peak of all processes, MiB", "image cache, MiB")
    for count, (peak, cache) in found.items():
        row(count, peak >> 20, cache >> 20)
    if found[max(found)][0] > (1 + MOST_GROWTH) * found[min(found)][0]:
        sys.exit("Memory grows with the images.")


if __name__ == "__main__":
    main()
