# yaml-language-server: $schema=job.schema.json
# Teaches a small model that sees to answer questions on pictures. See docs/images.md.
# Draw them first: python examples/draw_pictures.py
name: images
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  revision: "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
  processor_kwargs: {do_image_splitting: false}  # 64 tokens for each picture, and not 1,088
data:
  train:
    path: pictures/train.jsonl
    sha256: "c58487a67e02475c9f7228033089d80a7121f46379d8f6a9da6fef16d1c810fe"
  val:
    path: pictures/val.jsonl
    sha256: "2c06d82f13081d992cbc5f8b6b0349a8c4e3b1f88fb443801c2833398b0a3006"
lora: {r: 16, alpha: 32}
eval:
  metrics: [exact_match]
train:
  batch_size: 8
  lr_scheduler: wsd
