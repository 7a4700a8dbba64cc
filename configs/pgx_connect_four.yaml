env: pgx/connect_four
frames: 1e6
num_envs: 256
batch: {size: 8192}
algo: ippo
activation: relu
encoder: tdmarl.comm_models:Board
hidden: [128]
epochs: 2
minibatch: 512
lr: 0.002
entropy_coeff: 0.03
lmbda: 0.7
compile: true
precision: bf16
