# Q-learning, as in the paper of DIAL. PPO often stops exploring before the rare cases are right.
env: tdmarl/switch_riddle
algo: pqn
comm: dial
memory: gru
gamma: 1
