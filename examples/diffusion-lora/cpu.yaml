name: sd-twin
model: /tmp/tunery-twin/model
training_file: /tmp/tunery-twin/pictures
method: text_to_image
hyperparameters:
  max_steps: 80
  batch_size: 8
  learning_rate: 2.0e-2
  lora: {rank: 16, alpha: 32}
sample_prompts:
  - a red square
  - a blue square
compute: {nodes: 1, gpus_per_node: 0}
