# yaml-language-server: $schema=job.schema.json
# Teaches a model, by reward alone, to use its calculator on sums in words. See docs/agents.md.
# First: truetune train jobs/calculator-start.yaml
name: calculator
model:
  name: runs/calculator-start/model
data:  # a row's answer is only the reward's reference
  train:
    path: jobs/demo/sums-train.jsonl
    sha256: "1fb17938cb727374d3ce0b7d228218d6610bc52290994e91956bfc8b4c0451b8"
  val:
    path: jobs/demo/sums-val.jsonl
    sha256: "b638a762c679b51399ab80426c91d6757fa8de602fff646d4826e3936d18c67d"
lora: {r: 16, alpha: 32}
grpo:
  tools: [examples/calculator.py:calculate]
  rewards: [number]
  max_turns: 3
  max_new_tokens: 80  # of a whole episode
eval:
  metrics: [number]
train:
  batch_size: 8  # prompts, so 64 episodes
  max_steps: 16
  learning_rate: 2e-4  # for so few steps; over thousands, 1e-5
