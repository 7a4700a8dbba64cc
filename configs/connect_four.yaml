env: pettingzoo/classic/connect_four-v3
frames: 1e6
num_envs: 128
self_play: {pool: 6, sampling: pfsp}
algo: ippo
activation: relu
hidden: [128]
epochs: 3
minibatch: 512
lr: 0.002
entropy_coeff: 0.03
lmbda: 0.8
