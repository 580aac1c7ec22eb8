regard_hopper_part(regard_hopper_eight_bit choice.cpp eight_bit.cpp kernels.cu staged.cu)
