env: tdmarl/switch_riddle
comm: dial
memory: gru
critic_memory: gru
frames: 6e5
epochs: 4
gamma: 1
entropy_coeff: 0.02
