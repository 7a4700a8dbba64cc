env: jaxmarl/smax/2s3z
frames: 6e5
num_envs: 128
batch: {size: 8192}
hidden: [128, 128]
activation: relu
agent_index: true
normalize_observation: true
epochs: 3
minibatch: 1024
lr: 0.002
lmbda: 0.9
entropy_coeff: 0.003
compile: true
precision: bf16
