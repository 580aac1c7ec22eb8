regard_hopper_part(regard_hopper_eight_bit eight_bit.cpp kernels.cu staged.cu)
