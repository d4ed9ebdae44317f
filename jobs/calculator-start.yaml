# yaml-language-server: $schema=job.schema.json
# Shows a chat model how a call to a calculator is written. jobs/calculator.yaml goes on from it. See docs/agents.md.
name: calculator-start
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"
  chat_template: chatml  # the model's own has no tools
data:
  train:
    path: jobs/demo/sums-start.jsonl
    sha256: "fa503a8b65d4aca0c7b5fedcdbddb352a7bc4e0bed3c20f54ca5f6bc47fdf572"
lora: {r: 16, alpha: 32}
train:
  epochs: 3
