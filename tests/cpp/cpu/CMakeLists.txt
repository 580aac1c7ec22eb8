regard_test(cpu ALSO sanitized
  SOURCES cpu_quota_test.cpp exact_sums_test.cpp sparse_test.cpp LIBRARIES regard_semantics)
target_sources(cpu_test PRIVATE "$<FILTER:$<TARGET_OBJECTS:regard_cpu>,EXCLUDE,/cpu\\.cpp>")
target_link_libraries(cpu_test PRIVATE OpenMP::OpenMP_CXX)
