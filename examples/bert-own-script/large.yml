model:
  hidden_size: 1024
  intermediate_size: 4096
  num_hidden_layers: 24
  num_attention_heads: 16
  max_position_embeddings: 512
# Short sequences first, since attention is quadratic. A batch is for each process.
phases:
  - {steps: 225000, length: 128, batch_size: 64}
  - {steps: 25000, length: 512, batch_size: 16}
learning_rate: 1.0e-4
warmup_steps: 10000
log_every: 20
checkpoint_every: 2000
seed: 1
