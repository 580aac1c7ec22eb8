add_executable(regard_cli bench.cpp check.cpp explain.cpp flags.cpp info.cpp json.cpp main.cpp request.cpp)
target_link_libraries(regard_cli PRIVATE regard_conformance regard)
target_compile_options(regard_cli PRIVATE -Og)  # nothing here is hot, so it need not be slow to build
regard_compile_as_one(regard_cli)

set(nvidia_code "")
set(amd_code "")
if(REGARD_WITH_TILE_CUDA)
  list(TRANSFORM REGARD_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE nvidia_code)
  list(APPEND nvidia_code compute_${REGARD_OLDEST_CUDA_ARCHITECTURE})
endif()
if(REGARD_WITH_HOPPER)
  list(APPEND nvidia_code sm_90a)
endif()
if(REGARD_WITH_TILE_HIP)
  set(amd_code ${REGARD_HIP_ARCHITECTURES})
endif()
list(JOIN nvidia_code " " nvidia_code)
list(JOIN amd_code " " amd_code)
target_compile_definitions(regard_cli PRIVATE "REGARD_NVIDIA_CODE=\"${nvidia_code}\"" "REGARD_AMD_CODE=\"${amd_code}\"")

# It looks for the library beside itself, so the two can be copied anywhere. Installing adds a path.
set_target_properties(regard_cli PROPERTIES
  OUTPUT_NAME regard
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/src"
  BUILD_RPATH "$ORIGIN"
  INSTALL_RPATH "$ORIGIN")
