find_package(GTest REQUIRED)

# One program and one CTest test for an area: regard_test(NAME SOURCES ... LIBRARIES ...).
function(regard_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE "${PROJECT_SOURCE_DIR}/tests/cpp")
  target_link_libraries(${name}_test PRIVATE regard_settings GTest::gtest_main ${arg_LIBRARIES})
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
endfunction()

add_subdirectory(cpp/emulator)
