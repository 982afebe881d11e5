name: long-run
model: HuggingFaceTB/SmolLM2-135M-Instruct
training_file: data/corpus.jsonl
method: pretraining
hyperparameters:
  max_steps: 100
  batch_size: 4
  learning_rate: 5.0e-4
  max_length: 128
  lora: {rank: 8}
  checkpoint_every_steps: 10
  eval_every_steps: 50
compute: {nodes: 1, gpus_per_node: 0}
