cmake_minimum_required(VERSION 3.26)
project(regard VERSION 0.1.0 DESCRIPTION "Fused attention for CPUs and GPUs" LANGUAGES C CXX)

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Options)
include(Components)
include(Kernels)
include(Hip)

add_subdirectory(src)
add_subdirectory(python)
include(Package)

if(REGARD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
