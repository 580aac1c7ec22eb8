set(emu "${PROJECT_SOURCE_DIR}/src/arch/emu")
regard_component(regard_emulator
  ${emu}/fiber.cpp ${emu}/launcher.cpp ${emu}/machine.cpp ${emu}/product.cpp ${emu}/shared_memory.cpp)
target_compile_options(regard_emulator PRIVATE -O3 -ftls-model=initial-exec)

get_property(kernel_sources GLOBAL PROPERTY REGARD_KERNEL_SOURCES)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
regard_component(regard_emulated_kernels ${kernel_sources})
target_compile_options(regard_emulated_kernels PRIVATE -O1 -ffp-contract=off)

# libregard, with the tile and decode back ends on the CPU device.
regard_component(regard_emulated_platform "${PROJECT_SOURCE_DIR}/src/backends/gpu/emulated_platform.cpp")
regard_add_library(regard_emulated
  PARTS regard_emulator regard_emulated_kernels regard_emulated_platform WITH EMULATOR)

regard_test(emulator ALSO sanitized SOURCES machine_test.cpp scatter_test.cpp LIBRARIES regard_emulator)
regard_test(emulated_tile SOURCES tile_test.cpp "${PROJECT_SOURCE_DIR}/src/backends/tile/selection.cpp"
  LIBRARIES regard_conformance regard_emulated)
regard_test(emulated_bad_indices SOURCES bad_indices_test.cpp LIBRARIES regard_emulated)
