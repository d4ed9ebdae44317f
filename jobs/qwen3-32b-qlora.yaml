# yaml-language-server: $schema=job.schema.json
# QLoRA on a 32B model, on one GPU of 80 GB. It needs the extra `qlora`.
# See docs/gpus.md. This job has never run.
name: qwen3-32b-qlora
model:
  name: Qwen/Qwen3-32B
  quantize: nf4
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
  activation_checkpointing: true
cluster: {workers: 1, gpus_per_worker: 1}
