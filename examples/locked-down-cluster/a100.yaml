# Four nodes with 8 x A100 each, in attempts of up to a day. Untried on GPUs.
name: long-run
model: /shared/models/Llama-2-7b-hf
training_file: data/corpus.jsonl
method: pretraining
hyperparameters:
  max_steps: 20000
  batch_size: 512
  learning_rate: 2.0e-5
  max_length: 4096
  lora: false
  checkpoint_every_steps: 200
  eval_every_steps: 1000
compute: {nodes: 4, gpus_per_node: 8}
