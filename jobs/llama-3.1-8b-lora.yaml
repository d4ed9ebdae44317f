# yaml-language-server: $schema=job.schema.json
# LoRA on an 8B model, on one GPU of 80 GB. The model is gated: accept its licence, and set HF_TOKEN.
# See docs/gpus.md. This job has never run.
name: llama-3.1-8b-lora
model:
  name: meta-llama/Llama-3.1-8B-Instruct
data:  # the demo's, so that the job runs as it is; name your own and run `truetune pin`
  train:
    path: jobs/demo/train.jsonl
    sha256: "67193c9e529c6cd1229af9b4869514737ba91853530af341aa46428d4a1743d0"
  val:
    path: jobs/demo/val.jsonl
    sha256: "b5a00b677c097364a1360f8ab93dea059742f0aab8df630ce67ddf2518af29ff"
  max_seq_len: 8192
lora: {r: 16, alpha: 32}
train:
  epochs: 3
  lr_scheduler: wsd  # so that `train --from` can add epochs or data
  batch_size: 16
  activation_checkpointing: false  # there is room to keep them
cluster: {workers: 1, gpus_per_worker: 1}
