env: jaxmarl/smax/3m
algo: qmix
frames: 3e5
num_envs: 64
batch: {size: 1024}
agent_index: true
normalize_observation: true
replay_ratio: 4
compile: true
