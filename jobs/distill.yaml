# yaml-language-server: $schema=job.schema.json
# Distils SmolLM2-360M-Instruct into the 135M model. See docs/distillation.md.
name: distill
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # it ends an answer with the teacher's token, and the base model doesn't
  revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
data:  # the demo's, so that the job runs as it is; name your own and run `truetune pin`
  train:
    path: jobs/demo/train.jsonl
    sha256: "67193c9e529c6cd1229af9b4869514737ba91853530af341aa46428d4a1743d0"
  val:
    path: jobs/demo/val.jsonl
    sha256: "b5a00b677c097364a1360f8ab93dea059742f0aab8df630ce67ddf2518af29ff"
lora: {r: 16, alpha: 32}
distill:
  teacher:
    name: HuggingFaceTB/SmolLM2-360M-Instruct
    revision: "a10cc1512eabd3dde888204e902eca88bddb4951"
  temperature: 2.0
  alpha: 0.7
  top_k: null  # such as 64, to run the teacher once for all epochs and later runs
train:
  batch_size: 8
  learning_rate: 1e-3
