# Two nodes with 4 x A100 each. Untried on GPUs.
# Needs --input pets=JOB/images, where JOB was made from prepare.yaml.
name: train-pets
experiment: pets
command: >-
  python train.py --data ${{inputs.pets}} --base ${{inputs.base}} --out ${{outputs.model}}
  --lr ${{sweep.lr}} --epochs 20 --batch-size 32 --image-size 224 --workers 8 --precision bf16
environment: environment.yml
inputs:
  base: {model: timm/resnet50.a1_in1k}
outputs: [model]
sweep:
  lr: [3.0e-4, 1.0e-3]
distribution: {type: pytorch}
compute: {nodes: 2, gpus_per_node: 4, time_limit_minutes: 60}
