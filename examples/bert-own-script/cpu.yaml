name: train-bert
command: python bert.py -c tiny.yml --corpus ${{inputs.corpus}} --vocab ${{inputs.vocab}} --out ${{outputs.model}}
environment: requirements.txt
inputs:
  corpus: data/corpus.txt
  vocab: data/vocab.txt
outputs: [model]
distribution: {type: pytorch, processes_per_node: 2}
stall_minutes: 30
compute: {nodes: 1, gpus_per_node: 0, priority: low}
