regard_library_part(regard_gpu prepasses.cpp)
regard_kernels(regard_gpu_kernels "${REGARD_WITH_CUDA}" kernels.cu)
add_subdirectory(decode)
