regard_test(decode ALSO sanitized
  SOURCES schedule_test.cpp "${PROJECT_SOURCE_DIR}/src/backends/decode/plan.cpp"
    "${PROJECT_SOURCE_DIR}/src/backends/gpu/merge.cpp")
regard_test(emulated_finish SOURCES finish_test.cpp LIBRARIES regard_emulated)
