regard_library_part(regard_decode decode.cpp kernels.cpp plan.cpp)
regard_kernels(regard_decode_kernels "${REGARD_WITH_CUDA}" START_EARLY
  append.cu attend_64.cu attend_128.cu attend_256.cu attend_e4m3.cu wide.cu)
