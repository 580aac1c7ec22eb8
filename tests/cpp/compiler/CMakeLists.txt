regard_test(compiler SOURCES disk_cache_test.cpp nvrtc_test.cpp
  "${PROJECT_SOURCE_DIR}/src/backends/gpu/score_source.cpp" "${PROJECT_SOURCE_DIR}/src/backends/tile/selection.cpp"
  LIBRARIES regard_cuda_runtime regard_semantics)
regard_compile_as_one(compiler_test)
