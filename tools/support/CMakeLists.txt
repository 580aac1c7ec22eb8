add_executable(support_table pretend_h100.cpp table.cpp)
regard_link_parts(support_table)
target_link_libraries(support_table PRIVATE regard_conformance)
target_compile_options(support_table PRIVATE -Og)
target_link_options(support_table PRIVATE
  "LINKER:--wrap=cudaGetDeviceCount,--wrap=cudaGetDeviceProperties,--wrap=cudaGetDeviceProperties_v2"
  "LINKER:--wrap=_ZN6regard4sm9024driver_takes_tensor_mapsEi")

add_test(NAME support_page
  COMMAND sh -c "'$<TARGET_FILE:support_table>' | diff '${PROJECT_SOURCE_DIR}/docs/support.md' -")
