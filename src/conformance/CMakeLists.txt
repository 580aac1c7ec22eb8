regard_component(regard_oracle
  accuracy.cpp accuracy_of_tangents.cpp block.cpp compare.cpp eight_bits.cpp expected.cpp formula.cpp
  inputs.cpp matrix.cpp tensor.cpp unfused.cpp)

# It calls the C ABI but links to no library: a program adds `regard`, or a test build of it.
add_library(regard_conformance STATIC
  arguments.cpp case.cpp check.cpp device.cpp hip_device.cpp plan.cpp report.cpp resident.cpp targets.cpp
  trial.cpp cases/blocks.cpp cases/caches.cpp cases/cases.cpp cases/catalogue.cpp cases/decode.cpp
  cases/eight_bits.cpp cases/functions.cpp cases/hard.cpp cases/large.cpp cases/options.cpp cases/padding.cpp
  cases/plain.cpp cases/short.cpp cases/step.cpp cases/sweep.cpp cases/tangents.cpp)
find_package(Threads REQUIRED)
target_link_libraries(regard_conformance PUBLIC regard_settings Threads::Threads PRIVATE regard_oracle regard_hip_runtime)
target_compile_options(regard_conformance PRIVATE -Og)  # only the oracle is hot
regard_compile_as_one(regard_oracle regard_conformance)

if(REGARD_WITH_CUDA)
  target_sources(regard_conformance PRIVATE cuda_device.cpp)
  target_compile_definitions(regard_conformance PRIVATE REGARD_CONFORMANCE_CUDA)
  target_link_libraries(regard_conformance PRIVATE regard_cuda_runtime)
endif()
