# yaml-language-server: $schema=job.schema.json
# Goes on from the demo's model with DPO, so that it prefers "guests": "six" to "guests": 6.
# Run jobs/demo.yaml first. See docs/preference.md.
name: preference
model:
  name: runs/demo/model
data:
  train:
    path: jobs/demo/preference-train.jsonl
    sha256: "6017f409130930f0f067e7fd446fc9c7b16df7568466c5358501449404ab9b37"
  val:
    path: jobs/demo/preference-val.jsonl
    sha256: "e4526fe166e126a329009c7544bcc8a0a4f9db0aacf2395d4e12683694c1551c"
lora: {r: 16, alpha: 32}
preference: {loss: dpo, beta: 0.1, sft_weight: 0.2}
eval:
  metrics: [exact_match]
train:
  batch_size: 8
  learning_rate: 2e-4  # for twelve steps; over thousands of pairs, 5e-5
  eval_every: 4
