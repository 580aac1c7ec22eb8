# These test the library itself if it is built for HIP, and otherwise a copy that is, for two architectures.
if(REGARD_WITH_TILE_HIP)
  set(library regard)
else()
  set(library regard_hip)
  regard_hip_kernels(regard_hip_kernels gfx942 gfx1100)
  regard_add_library(regard_hip
    PARTS regard_tile_hip regard_hip_kernels regard_hip_launcher regard_hip_runtime WITH TILE_HIP)
endif()

find_package(Python REQUIRED)
get_property(code_objects GLOBAL PROPERTY REGARD_HIP_CODE_OBJECTS)
add_test(NAME hip_code
  COMMAND Python::Interpreter "${PROJECT_SOURCE_DIR}/tools/amd_kernels.py" "${REGARD_LLVM_BIN}" ${code_objects})

regard_test(hip_no_device SOURCES elementary_test.cpp no_device_test.cpp LIBRARIES ${library} ${CMAKE_DL_LIBS})

# The library takes the runtime that a process already has, and finds it by this name.
find_path(REGARD_HIP_HEADERS hip/hip_runtime_api.h HINTS "${rocm}/include" REQUIRED)
add_library(hip_stand_in SHARED stand_in.cpp)
set_target_properties(hip_stand_in PROPERTIES OUTPUT_NAME amdhip64_stand_in)
target_include_directories(hip_stand_in SYSTEM PUBLIC "${REGARD_HIP_HEADERS}")
target_include_directories(hip_stand_in PRIVATE ..)
target_compile_definitions(hip_stand_in PUBLIC __HIP_PLATFORM_AMD__)
target_compile_options(hip_stand_in PRIVATE -O1)
target_link_libraries(hip_stand_in PRIVATE regard_emulator)

get_property(sources GLOBAL PROPERTY REGARD_HIP_KERNEL_SOURCES)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
foreach(generation CDNA RDNA3 RDNA4)
  regard_component(regard_emulated_${generation} ${sources})
  target_compile_definitions(regard_emulated_${generation} PRIVATE REGARD_${generation})
  target_compile_options(regard_emulated_${generation} PRIVATE -O1 -ffp-contract=off)
  target_link_libraries(hip_stand_in PRIVATE regard_emulated_${generation})
endforeach()

regard_test(hip_host SOURCES host_test.cpp LIBRARIES ${library} hip_stand_in)
regard_test(hip_conformance SOURCES append_test.cpp conformance_test.cpp
  LIBRARIES regard_conformance ${library} hip_stand_in)
target_compile_definitions(hip_conformance_test PRIVATE "REGARD_WITH_TILE_HIP=$<BOOL:${REGARD_WITH_TILE_HIP}>")
target_link_options(hip_conformance_test PRIVATE LINKER:--no-as-needed)

add_custom_target(hip_tests DEPENDS hip_conformance_test hip_host_test hip_no_device_test)
