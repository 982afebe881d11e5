# Needs --input pets=JOB/images, where JOB was made from prepare.yaml.
name: train-pets
experiment: pets
command: >-
  python train.py --data ${{inputs.pets}} --base ${{inputs.base}} --out ${{outputs.model}}
  --lr ${{sweep.lr}} --epochs 4 --batch-size 8 --image-size 32 --workers 0 --precision no
environment: environment.yml
inputs:
  base: {model: timm/resnet18.a1_in1k}
outputs: [model]
sweep:
  lr: [1.0e-6, 3.0e-3]
distribution: {type: pytorch, processes_per_node: 2}
compute: {nodes: 1, gpus_per_node: 0}
