"""`truetune data import` on the ways in which people store images, and what the model then gets to see."""

import base64
import hashlib
import http.server
import io
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageCms

from tests import pictures
from truetune.data.images import pixels
from truetune.data.rows import parse_row
from truetune.data.strict_json import RowError
from truetune.storage.location import locate

PNG = [pictures.png(number) for number in range(2)]
HASHES = [hashlib.sha256(each).hexdigest() for each in PNG]
URL = "data:image/png;base64," + base64.b64encode(PNG[0]).decode()
COLUMNS = ["--prompt", "question", "--target", "answer"]
ANSWER = {"role": "assistant", "content": "red"}


@pytest.fixture(autouse=True)
def _pictures():
    Path("in/pics").mkdir(parents=True)
    for number, content in enumerate(PNG):
        Path(f"in/pics/{number}.png").write_bytes(content)


def jsonl(*rows, name="in/rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def imported(cli, *arguments, output="out/rows.jsonl"):
    outcome = cli("data", "import", *arguments, "--output", output)
    assert outcome.returncode == 0, outcome.stderr
    return read(output)


def read(manifest):
    rows = [parse_row(line, None, locate(manifest).parent) for line in Path(manifest).read_bytes().splitlines()]
    for row in rows:
        assert all(hashlib.sha256(Path(path).read_bytes()).hexdigest() == pin for pin, path in row.image_paths.items())
    return rows


def asked(*parts):
    return {"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


def parquet():
    image = {"bytes": PNG[0], "path": "gone.png"}
    pq.write_table(pa.Table.from_pylist([{"picture": image, "question": "Colour?", "answer": "red"}]), "in/a.parquet")
    return ["in/a.parquet", *COLUMNS, "--image", "picture"]


def image_folder():
    jsonl({"file_name": "0.png", "question": "Colour?", "answer": "red"}, name="in/pics/metadata.jsonl")
    return ["in/pics", *COLUMNS]


def llava(text="<image>\nColour?", image="pics/0.png"):
    turns = [{"from": "human", "value": text}, {"from": "gpt", "value": "red"}]
    return [jsonl({"image": image, "conversations": turns})]


FORMS = {
    "paths": lambda: [jsonl({"p": "pics/0.png", "question": "Colour?", "answer": "red"}), *COLUMNS, "--image", "p"],
    "an image folder": image_folder,
    "Parquet": parquet,
    "LLaVA": llava,
    "LLaVA, with a root": lambda: [*llava(image="0.png"), "--image-root", "in/pics"],
    "LLaMA-Factory": lambda: [
        jsonl({"messages": [{"role": "user", "content": "<image>Colour?"}, ANSWER], "images": ["in/pics/0.png"]})
    ],
    "Alpaca": lambda: [jsonl({"instruction": "<image>Colour?", "output": "red", "images": ["pics/0.png"]})],
    "OpenAI": lambda: [
        jsonl(
            {"messages": [asked({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, "Colour?"), ANSWER]}
        )
    ],
    "TRL": lambda: [
        jsonl({"messages": [asked({"type": "image", "text": None, "index": 0}, "Colour?"), ANSWER], "images": [URL]})
    ],
    "Anthropic": lambda: [
        jsonl(
            {"messages": [asked({"type": "image", "source": {"type": "base64", "data": URL[22:]}}, "Colour?"), ANSWER]}
        )
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_row_which_can_move_and_be_imported_again(cli, form):
    [row] = imported(cli, *FORMS[form]())
    question = {"role": "user", "content": "Colour?", "images": [{"sha256": HASHES[0], "at": 0}]}
    assert row.conversation.messages == [question, ANSWER]
    assert [row.id] == [each.id for each in imported(cli, *FORMS["paths"](), output="paths.jsonl")]
    for folder in ("in", "out"):
        shutil.move(folder, f"moved/{folder}")
    assert imported(cli, "moved/out/rows.jsonl", output="again/a.jsonl")[0].conversation == row.conversation


def test_several_images_keep_their_places_in_preference_and_prompt_rows_too(cli):
    images = ["pics/1.png", "pics/0.png"]
    places = [{"sha256": HASHES[1], "at": 3}, {"sha256": HASHES[0], "at": 7}]
    pair = {"prompt": "Is <image> or <image> red?", "chosen": "a", "rejected": "b", "images": images}
    [row] = imported(cli, jsonl(pair))
    assert row.conversation.messages[0]["images"] == row.rejected.conversation.messages[0]["images"] == places
    [row] = imported(cli, "in/rows.jsonl", "--prompt=prompt", "--image=images", "--ignore=chosen,rejected", output="b")
    assert row.is_prompt and row.conversation.messages[0]["images"] == places


def test_a_folder_of_captions_takes_one_prompt_for_every_row(cli):
    jsonl(*({"file_name": f"{n}.png", "text": "red"} for n in range(2)), name="in/pics/metadata.jsonl")
    flags = ["data", "import", "in/pics", "--target=text", "--output=out.jsonl"]
    assert "put {} after it" in cli(*flags, "--prompt=Describe it.").refusal()
    assert "not read" not in cli(*flags, "--prompt=Describe it.{}").stderr
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["messages"][0]["content"][1]["text"] for row in rows] == ["Describe it."] * 2


def test_rows_that_images_link_stay_in_one_split(cli):
    for number in range(40):
        Path(f"in/pics/{number}.png").write_bytes(pictures.png(number))
    groups = [[n // 3] for n in range(120)] + [[n, n + 1] for n in range(0, 40, 2)]
    rows = [
        {"p": [f"pics/{x}.png" for x in some], "question": f"q{n % 3}", "answer": f"a{n}"}
        for n, some in enumerate(groups)
    ]
    train = imported(cli, jsonl(*rows), *COLUMNS, "--image=p", "--val-output=val/v.jsonl", "--val-fraction=0.3")
    seen, held = ({pin for row in some for pin in row.image_paths} for some in (train, read("val/v.jsonl")))
    assert (len(seen), len(held), len(seen | held)) == (28, 12, 40)


def test_a_web_address_is_fetched_only_when_asked(cli):
    requests = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        arguments = llava(image=f"http://127.0.0.1:{server.server_port}/in/pics/1.png")
        assert "--fetch-images" in cli("data", "import", *arguments, "--output=a").refusal() and not requests
        assert list(imported(cli, *arguments, "--fetch-images")[0].image_paths) == [HASHES[1]]
        server.shutdown()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: llava(image="gone.png"), 'gone.png" is missing. Restore it, or pass --image-root'),
        (lambda: llava(image="rows.jsonl"), "is damaged, or is in none of the formats"),
        (lambda: llava("<image><image>"), "have 2 places for an image, and the row has 1 image"),
        (
            lambda: [jsonl({"messages": [asked({"type": "image"}, "a"), ANSWER]})],
            "1 place for an image, and the row has 0",
        ),
        (lambda: FORMS["paths"]()[:-2], "pass --image p"),
    ],
)
def test_a_row_whose_image_cannot_be_used_is_refused_with_its_line(cli, arguments, message):
    refusal = cli("data", "import", *arguments(), "--output=out.jsonl").refusal()
    assert "rows.jsonl line 1" in refusal and message in refusal


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_photographs_give_what_a_person_sees(monkeypatch):
    seen = np.full((32, 48, 3), 255, np.uint8)
    seen[:16, :16], seen[16:, 32:] = (200, 30, 30), (30, 30, 200)
    upright, exif = Image.fromarray(seen), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    opacity = np.where((seen == 255).all(-1, keepdims=True), 0, 255).astype(np.uint8)
    grey = np.asarray(upright.convert("L"))
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    cases = [
        (saved(upright.rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0), seen),
        (saved(upright.convert("CMYK"), "JPEG", quality=100), seen),
        (saved(Image.fromarray(np.dstack([seen * (opacity > 0), opacity])), "PNG"), seen),
        (saved(Image.fromarray(np.dstack([seen * (opacity > 0), opacity])), "WEBP", lossless=True), seen),
        (saved(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"), np.dstack([grey] * 3)),
        (saved(upright, "PNG", icc_profile=srgb), seen),
        (saved(upright, "PNG", icc_profile=b"broken"), seen),
    ]
    for content, expected in cases:
        assert np.abs(np.asarray(pixels.decode(content, "a"), int) - expected).max() <= 3
    with pytest.raises(RowError, match="is damaged"):
        pixels.decode(cases[1][0][:-200], "a")
    monkeypatch.setattr(pixels, "MAX_PIXELS", 1000)
    with pytest.raises(RowError, match="over 1,000 pixels, the limit"):
        pixels.decode(cases[0][0], "a")
