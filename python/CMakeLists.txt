# The native files of the Python package. For work on a checkout, put them beside its sources with
#   cmake --install build --component python --prefix python

set(in_package COMPONENT python EXCLUDE_FROM_ALL)

# A wheel holds no links, so the library goes in once, under the name by which the command asks for it.
install(PROGRAMS $<TARGET_FILE:regard> RENAME $<TARGET_SONAME_FILE_NAME:regard> DESTINATION regard/lib ${in_package})
if(TARGET regard_cli)
  set_property(TARGET regard_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS regard_cli DESTINATION regard/bin OPTIONAL ${in_package})
endif()

# So that a C program can be built against the wheel alone.
configure_file(regardConfig.cmake.in regardConfig.cmake @ONLY)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include" DESTINATION regard ${in_package})
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/regardConfig.cmake" "${PROJECT_BINARY_DIR}/regardConfigVersion.cmake"
        DESTINATION regard/lib/cmake/regard ${in_package})

add_subdirectory(xla)
add_subdirectory(native)
