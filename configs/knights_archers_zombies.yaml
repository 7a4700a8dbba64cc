env: pettingzoo/butterfly/knights_archers_zombies-v11
algo: ippo
frames: 1e5
batch: {size: 2048}
activation: relu
normalize_observation: true
lr: 7e-4
epochs: 4
gamma: 0.98
entropy_coeff: 0.005
