env: jaxmarl/overcooked_v2
env_kwargs: {layout: cramped_room}
transforms:
  - {class_path: "tdmarl.transforms:ShapeReward", init_args: {steps: 8e5}}
frames: 1e6
num_envs: 128
batch: {size: 8192}
algo: ippo
activation: relu
epochs: 4
minibatch: 1024
lr: 0.001
lmbda: 0.95
entropy_coeff: 0.02
compile: true
precision: bf16
