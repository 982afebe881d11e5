# Four A100s of one node. Untried on GPUs.
name: sd-lora
model: stable-diffusion-v1-5/stable-diffusion-v1-5
training_file: data/pictures
method: text_to_image
hyperparameters:
  max_steps: 3000
  batch_size: 16
  learning_rate: 1.0e-4
  resolution: 512
  lora: {rank: 16, alpha: 32}
sample_prompts:
  - a lighthouse at dusk
  - a fire truck in the snow
compute: {nodes: 1, gpus_per_node: 4, time_limit_minutes: 120}
