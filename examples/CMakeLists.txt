# The C and C++ examples, as a project of their own that uses an installed Regard:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples

cmake_minimum_required(VERSION 3.16)
project(regard_examples LANGUAGES C CXX)

if(NOT TARGET regard::regard)
  find_package(regard 0.1 REQUIRED)
endif()

add_executable(forward forward.c)
target_link_libraries(forward PRIVATE regard::regard)

add_executable(learn_bias learn_bias.cpp)
target_link_libraries(learn_bias PRIVATE regard::regard)
target_compile_features(learn_bias PRIVATE cxx_std_17)
