# Two nodes with 8 x A100 each, for days, whenever nothing more urgent needs them. Untried on GPUs.
name: train-bert
command: python bert.py -c large.yml --corpus ${{inputs.corpus}} --vocab ${{inputs.vocab}} --out ${{outputs.model}}
environment: requirements.txt
inputs:
  corpus: data/corpus.txt
  vocab: data/vocab.txt
outputs: [model]
distribution: {type: pytorch}
stall_minutes: 30
compute: {nodes: 2, gpus_per_node: 8, priority: low}
