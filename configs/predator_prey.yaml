# IC3Net's easy level: three blind predators on a grid of 5 by 5 cells.
env: tdmarl/predator_prey
frames: 6e5
comm: commnet
memory: gru
sequence_length: 8
activation: relu
epochs: 4
gamma: 0.95
lmbda: 0.9 # with the defaults of this and the next two, the predators take 9.4 steps
entropy_coeff: 0.03
entropy_schedule: linear
