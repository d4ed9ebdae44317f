name: kept
output: run
model: {name: base}
data: {train: {path: "train.jsonl", sha256: "b56f9a2385797dcb9d2c9bfa25912c92880ef10c2b578d798469850df00095eb"}, val: {path: "val.jsonl", sha256: "fa373142eccd8f41616251889785ff3c8ca6f16e837090a22d657255a4c7d4a4"}}
train: {batch_size: 4, epochs: 10, learning_rate: 0.01, checkpoint_every: 1}
lora: {r: 2, dropout: 0, target_modules: [q_proj, v_proj]}
cluster: {workers: 1}
distill: {teacher: {name: teacher}, top_k: 4, cache: teacher-cache}
