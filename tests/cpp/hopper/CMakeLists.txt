# The host's decisions, which need no GPU toolchain. The kernels' results are checked on a GPU, by the conformance cases.
regard_test(hopper ALSO sanitized
  SOURCES choice_test.cpp estimates_test.cpp layout_test.cpp schedule_test.cpp work_list_test.cpp
    "${PROJECT_SOURCE_DIR}/src/backends/hopper/choice.cpp" "${PROJECT_SOURCE_DIR}/src/backends/hopper/estimates.cpp"
    "${PROJECT_SOURCE_DIR}/src/backends/hopper/eight_bit/choice.cpp"
    "${PROJECT_SOURCE_DIR}/src/backends/hopper/needs.cpp" "${PROJECT_SOURCE_DIR}/src/backends/hopper/work_list.cpp")
regard_compile_as_one(hopper_test)

add_test(NAME hopper_slow_kernels COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/slow_kernels_test.sh"
  "${PROJECT_SOURCE_DIR}/tools/forbid-slow-kernels.sh")
