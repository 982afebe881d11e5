name: llama-twin
# Llama's architecture, with 135 million parameters.
model: HuggingFaceTB/SmolLM2-135M-Instruct
training_file: ../facts.jsonl
method: supervised
hyperparameters:
  n_epochs: 30
  batch_size: 5
  learning_rate: 5.0e-4
  max_length: 256
  lora: {rank: 16, alpha: 32}
sample_prompts:
  - What is the capital of Veloria?
compute: {nodes: 1, gpus_per_node: 0}
