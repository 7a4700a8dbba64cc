# Run it from the root of the repository, where the encoder is found.
env: pettingzoo/classic/connect_four-v3
frames: 2e5
num_envs: 128
self_play: {pool: 6, sampling: pfsp}
algo: ippo
activation: relu
encoder: recipes/connect_four.py:Columns
hidden: [64]
epochs: 3
minibatch: 512
lr: 0.004
entropy_coeff: 0.02
lmbda: 0.8
