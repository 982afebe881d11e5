# One node with 8 x A100. Untried on GPUs.
name: llama-2-dolly
# Gated: the project needs the secret HF_TOKEN. A copy in a bucket needs none: s3://lab-models/llama-2-7b
model: meta-llama/Llama-2-7b-hf
training_file: data/dolly.jsonl
method: supervised
hyperparameters:
  n_epochs: 3
  batch_size: 128
  learning_rate: 2.0e-4
  max_length: 2048
  lora: {rank: 16, alpha: 32}
sample_prompts:
  - Explain in two sentences why the sky is blue.
compute: {nodes: 1, gpus_per_node: 8, memory_gb: 256, time_limit_minutes: 120}
