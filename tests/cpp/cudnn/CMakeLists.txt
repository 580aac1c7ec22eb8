regard_test(cudnn SOURCES gpu_test.cpp translation_test.cpp
  LIBRARIES regard_conformance regard regard_cudnn regard_cuda_runtime regard_semantics)
