if(CMAKE_CROSSCOMPILING)
  # Debian has GoogleTest's library for the host alone, but its source too.
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10)
  set(BUILD_GMOCK OFF)
  set(INSTALL_GTEST OFF)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -O0)
else()
  find_package(GTest REQUIRED)
endif()

# `make test` runs some tests again, under qemu and under the sanitizers. Each set has a target and a label.
add_custom_target(arm_tests)
add_custom_target(sanitized_tests)

# One program and one CTest test for an area: regard_test(NAME [ALSO arm sanitized] SOURCES ... LIBRARIES ...).
function(regard_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "ALSO;SOURCES;LIBRARIES")
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE "${PROJECT_SOURCE_DIR}/tests/cpp")
  target_link_libraries(${name}_test PRIVATE regard_settings GTest::gtest_main ${arg_LIBRARIES})
  target_compile_options(${name}_test PRIVATE -Og)  # GoogleTest's macros are slow to optimise
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_property(TEST ${name} PROPERTY LABELS ${arg_ALSO})
  foreach(label IN LISTS arg_ALSO)
    add_dependencies(${label}_tests ${name}_test)
  endforeach()
endfunction()

add_subdirectory(cpp/conformance)
add_subdirectory(cpp/emulator)
add_subdirectory(cpp/decode)
add_subdirectory(cpp/hopper)
add_subdirectory(cpp/short)
if(REGARD_WITH_CPU)
  add_subdirectory(cpp/cpu)
endif()
if(REGARD_WITH_CUDA)
  add_subdirectory(cpp/compiler)
endif()
if(REGARD_WITH_HIP_TESTS)
  add_subdirectory(cpp/hip)
endif()

if(REGARD_WITH_CUDNN)
  add_subdirectory(cpp/cudnn)
endif()

regard_test(semantics ALSO arm sanitized
  SOURCES cpp/arch/cuda_code_test.cpp
    cpp/semantics/base_test.cpp cpp/semantics/dropout_test.cpp cpp/semantics/score_function_test.cpp
    cpp/semantics/visibility_test.cpp
  LIBRARIES regard_semantics)
regard_test(cli ALSO sanitized SOURCES cpp/cli/cli_test.cpp)
target_compile_definitions(cli_test PRIVATE "REGARD_COMMAND=\"$<TARGET_FILE:regard_cli>\"")
add_dependencies(cli_test regard_cli)
regard_test(dispatch ALSO sanitized
  SOURCES cpp/dispatch/dispatch_test.cpp LIBRARIES regard_capi regard_dispatch regard_semantics)
regard_test(capi ALSO sanitized
  SOURCES cpp/capi/abi_test.cpp cpp/capi/fuzz_test.cpp cpp/capi/validation_test.cpp LIBRARIES regard)
regard_compile_as_one(capi_test semantics_test)
foreach(switch CPU CUDA CUDNN HOPPER TILE_HIP)
  target_compile_definitions(capi_test PRIVATE "REGARD_WITH_${switch}=$<BOOL:${REGARD_WITH_${switch}}>")
endforeach()
target_compile_definitions(capi_test PRIVATE
  "REGARD_WITH_TILE=$<OR:$<BOOL:${REGARD_WITH_TILE_CUDA}>,$<BOOL:${REGARD_WITH_TILE_HIP}>>")

if(REGARD_WITH_CPU AND REGARD_WITH_TILE_CUDA AND REGARD_WITH_HOPPER AND REGARD_WITH_CUDNN)
  add_subdirectory("${PROJECT_SOURCE_DIR}/tools/support" support)
endif()

add_subdirectory("${PROJECT_SOURCE_DIR}/examples" examples EXCLUDE_FROM_ALL)  # for clang-tidy
add_library(bench_limits OBJECT EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/bench/measure/limits.cpp")  # the same
target_link_libraries(bench_limits PRIVATE regard_settings $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
target_compile_definitions(bench_limits PRIVATE REGARD_ISA=baseline REGARD_ISA_HEADER="arch/simd/baseline.hpp")
foreach(name package switches)
  add_test(NAME ${name} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/build/${name}_test.sh"
    "${CMAKE_COMMAND}" "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}")
  set_property(TEST ${name} PROPERTY LABELS build)
endforeach()
