if(REGARD_WITH_CUDA)
  regard_library_part(regard_cuda_runtime arch/cuda/runtime.cpp)
  target_link_libraries(regard_cuda_runtime PUBLIC CUDA::cudart_static)
endif()
