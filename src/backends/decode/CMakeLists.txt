regard_library_part(regard_decode decode.cpp kernels.cpp mixed_batch.cpp plan.cpp)
regard_compile_as_one(regard_decode)
target_compile_definitions(regard_decode PRIVATE "REGARD_WITH_HOPPER=$<BOOL:${REGARD_WITH_HOPPER}>")
regard_kernels(regard_decode_kernels "${REGARD_WITH_CUDA}" START_EARLY
  attend_16.cu attend_e4m3.cu small.cu solo.cu wide.cu)
