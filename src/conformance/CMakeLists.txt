# It calls the C ABI but links to no library: a program adds `regard`, or a test build of it.
add_library(regard_conformance STATIC
  accuracy.cpp arguments.cpp block.cpp case.cpp check.cpp compare.cpp device.cpp expected.cpp inputs.cpp
  matrix.cpp plan.cpp report.cpp resident.cpp targets.cpp tensor.cpp trial.cpp unfused.cpp
  cases/cases.cpp cases/catalogue.cpp cases/decode.cpp cases/hard.cpp cases/large.cpp cases/options.cpp
  cases/plain.cpp cases/sweep.cpp)
find_package(Threads REQUIRED)
target_link_libraries(regard_conformance PUBLIC regard_settings Threads::Threads)

# These only describe and count, so optimising them would just slow the build.
set_source_files_properties(
  arguments.cpp case.cpp check.cpp plan.cpp report.cpp resident.cpp targets.cpp trial.cpp
  cases/cases.cpp cases/catalogue.cpp cases/decode.cpp cases/hard.cpp cases/large.cpp cases/options.cpp
  cases/plain.cpp cases/sweep.cpp PROPERTIES COMPILE_OPTIONS -Og)

if(REGARD_WITH_CUDA)
  target_sources(regard_conformance PRIVATE cuda_device.cpp)
  target_compile_definitions(regard_conformance PRIVATE REGARD_CONFORMANCE_CUDA)
  target_link_libraries(regard_conformance PRIVATE regard_cuda_runtime)
endif()
