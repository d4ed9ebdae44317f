# yaml-language-server: $schema=job.schema.json
# LoRA on an 8B model, on eight GPUs of 80 GB. Each holds the whole model, 16 GB in bf16.
# See docs/gpus.md. This job has never run.
name: qwen3-8b-lora
output: s3://my-bucket/runs/qwen3-8b-lora
model:
  name: Qwen/Qwen3-8B
data:  # the demo's, so that the job runs as it is; name your own and run `truetune pin`
  train:
    path: jobs/demo/train.jsonl
    sha256: "67193c9e529c6cd1229af9b4869514737ba91853530af341aa46428d4a1743d0"
  val:
    path: jobs/demo/val.jsonl
    sha256: "b5a00b677c097364a1360f8ab93dea059742f0aab8df630ce67ddf2518af29ff"
  max_seq_len: 4096
lora: {r: 16, alpha: 32}
train:
  epochs: 3
  lr_scheduler: wsd  # so that `train --from` can add epochs or data
  batch_size: 64
  packs_per_step: 8  # a multiple of the workers, so that none idles
cluster: {workers: 8, cpus_per_worker: 4, gpus_per_worker: 1}
