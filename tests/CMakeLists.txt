find_package(GTest REQUIRED)

# One program and one CTest test for an area: regard_test(NAME SOURCES ... LIBRARIES ...).
function(regard_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE "${PROJECT_SOURCE_DIR}/tests/cpp")
  target_link_libraries(${name}_test PRIVATE regard_settings GTest::gtest_main ${arg_LIBRARIES})
  target_compile_options(${name}_test PRIVATE -O1)  # GoogleTest's macros are slow to optimise
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()

add_subdirectory(cpp/emulator)

regard_test(semantics
  SOURCES cpp/semantics/base_test.cpp cpp/semantics/dropout_test.cpp cpp/semantics/visibility_test.cpp
  LIBRARIES regard_semantics)
regard_test(dispatch SOURCES cpp/dispatch/dispatch_test.cpp LIBRARIES regard_capi regard_dispatch regard_semantics)
regard_test(capi SOURCES cpp/capi/abi_test.cpp cpp/capi/fuzz_test.cpp cpp/capi/validation_test.cpp LIBRARIES regard)
