# yaml-language-server: $schema=job.schema.json
# Teaches SmolLM2-135M to turn a sentence into JSON. Run it from the folder that holds jobs/.
# To start a job of your own: copy it, change the name and the paths, and run `truetune pin`.
name: demo
model:
  name: HuggingFaceTB/SmolLM2-135M
  revision: "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
data:
  train:
    path: jobs/demo/train.jsonl
    sha256: "67193c9e529c6cd1229af9b4869514737ba91853530af341aa46428d4a1743d0"
  val:
    path: jobs/demo/val.jsonl
    sha256: "b5a00b677c097364a1360f8ab93dea059742f0aab8df630ce67ddf2518af29ff"
lora: {r: 16, alpha: 32}  # leave out to train every weight
eval:
  metrics: [exact_match]
train:
  epochs: 1
  lr_scheduler: wsd  # so that `train --from` can add epochs or data
  batch_size: 8
  learning_rate: 1e-3
  eval_every: 10
