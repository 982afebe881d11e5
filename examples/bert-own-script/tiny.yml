model:
  hidden_size: 64
  intermediate_size: 256
  num_hidden_layers: 2
  num_attention_heads: 2
  max_position_embeddings: 64
phases:
  - {steps: 8000, length: 16, batch_size: 16}
  - {steps: 1000, length: 64, batch_size: 8}
learning_rate: 2.0e-3
warmup_steps: 10
log_every: 10
checkpoint_every: 500
seed: 1
