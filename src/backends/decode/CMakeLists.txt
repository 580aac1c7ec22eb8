regard_library_part(regard_decode decode.cpp kernels.cpp mixed_batch.cpp plan.cpp)
target_compile_definitions(regard_decode PRIVATE "REGARD_WITH_HOPPER=$<BOOL:${REGARD_WITH_HOPPER}>")
regard_kernels(regard_decode_kernels "${REGARD_WITH_CUDA}" START_EARLY
  attend_64.cu attend_128.cu attend_256.cu attend_e4m3.cu small.cu solo.cu wide.cu)
