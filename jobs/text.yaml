# yaml-language-server: $schema=job.schema.json
# Trains a Llama of 7M parameters from scratch on plain text. See docs/manifests.md.
name: text
model:
  name: HuggingFaceTB/SmolLM2-135M  # for its tokenizer and its config
  revision: "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"
  from_scratch: true  # without this and `config`, the job continues the model's pre-training
  config: {hidden_size: 128, intermediate_size: 384, num_hidden_layers: 4, num_attention_heads: 4, num_key_value_heads: 2}
data:  # the demo's sentences, so that the job runs as it is; name your own and run `truetune pin`
  train:
    path: jobs/demo/text-train.jsonl
    sha256: "a4a2425ea9a42bb05ec81abd294d36093f6c5b3239fd127abb892214f5b93874"
  val:
    path: jobs/demo/text-val.jsonl
    sha256: "272df02e1bc004e35573f3fb52f340d34f8bd2bc8bcc2b51517951a9a4f53627"
  max_seq_len: 129
train:
  epochs: 3
  batch_size: 8
  learning_rate: 3e-3
  weight_decay: 0.1
