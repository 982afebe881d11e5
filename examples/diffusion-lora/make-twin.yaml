name: make-sd-twin
command: python make_twin.py --builder ${{inputs.builder}} --model ${{outputs.model}} --pictures ${{outputs.pictures}}
inputs:
  builder: ../../runtime/tests/tiny_pipeline.py
outputs: [model, pictures]
compute: {gpus_per_node: 0}
