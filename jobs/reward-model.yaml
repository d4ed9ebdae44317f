# yaml-language-server: $schema=job.schema.json
# Trains a model to score a right answer in one word above any other. See docs/heads.md.
name: reward-model
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
data:
  train:
    path: jobs/demo/short-train.jsonl
    sha256: "258965d0e0c3d86640c2044185f1a2aa0da13f542e3fbf8f4a8e5786e7539c28"
  val:
    path: jobs/demo/short-val.jsonl
    sha256: "75a897a1b194b9074fe5434f2550094cf460f619023bd105fb918ad06d51d0cf"
lora: {r: 16, alpha: 32}
reward_model: {}
train:
  epochs: 2
