regard_library_part(regard_gpu backward.cpp copies.cpp merge.cpp plan.cpp sequences.cpp summary.cpp
  score_source.cpp term_gradients.cpp)
regard_compile_as_one(regard_gpu)
regard_kernels(regard_gpu_kernels "${REGARD_WITH_CUDA}" START_EARLY kernels.cu option_kernels.cu)

if(REGARD_WITH_CUDA)
  regard_library_part(regard_cuda_platform cuda_platform.cpp)
  target_link_libraries(regard_cuda_platform PUBLIC regard_cuda_runtime)
  list(JOIN REGARD_CUDA_ARCHITECTURES "," architectures)
  target_compile_definitions(regard_cuda_platform PRIVATE "REGARD_CUDA_ARCHITECTURES=${architectures}"
    "REGARD_WITH_HOPPER=$<BOOL:${REGARD_WITH_HOPPER}>")
endif()
