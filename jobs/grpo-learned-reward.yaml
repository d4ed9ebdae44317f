# yaml-language-server: $schema=job.schema.json
# As jobs/grpo.yaml, but a model takes the place of exact_match. See docs/heads.md.
# First: truetune train jobs/reward-model.yaml
name: grpo-learned-reward
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
data:  # a row's answer is only the metrics' reference: the model never sees it
  train:
    path: jobs/demo/questions-train.jsonl
    sha256: "9f73cecf40d5484e1af1122911f6d93d7735bcb7a5aee8128b215b2462f2394e"
  val:
    path: jobs/demo/questions-val.jsonl
    sha256: "7bfe6556ba2388c3269f64533725de91022f95913751bbbfe7cb527ccfc54bd2"
lora: {r: 16, alpha: 32}
grpo:
  rewards: [runs/reward-model, f1]  # the model scores all long answers alike, so f1 shows the way at first
  reward_weights: [0.1, 1]
  group_size: 8
  max_new_tokens: 16
eval:
  metrics: [exact_match]
train:
  batch_size: 8  # prompts, so 64 answers
  learning_rate: 3e-4  # for so few steps; over thousands, 1e-5
  max_steps: 20
