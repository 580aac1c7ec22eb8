# The native files of the Python package. For work on a checkout, put them beside its sources with
#   cmake --install build --component python --prefix python

set(in_package COMPONENT python EXCLUDE_FROM_ALL)

# A wheel holds no links, so the library goes in once, under the name by which the command asks for it.
install(PROGRAMS $<TARGET_FILE:regard> RENAME $<TARGET_SONAME_FILE_NAME:regard> DESTINATION regard/lib ${in_package})
if(TARGET regard_cli)
  set_property(TARGET regard_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS regard_cli DESTINATION regard/bin OPTIONAL ${in_package})
endif()

# Under its own name, so that a process that has loaded PyTorch's copy keeps one pool of threads.
if(REGARD_BUNDLE_OPENMP)
  file(REAL_PATH "${OpenMP_gomp_LIBRARY}" gomp)
  set_property(TARGET regard APPEND PROPERTY BUILD_RPATH "$ORIGIN")
  install(PROGRAMS "${gomp}" RENAME libgomp.so.1 DESTINATION regard/lib ${in_package})
  install(FILES "${PROJECT_SOURCE_DIR}/third_party/libgomp/NOTICE" DESTINATION regard/lib ${in_package})
endif()

# So that a C program can be built against the wheel alone.
configure_file(regardConfig.cmake.in regardConfig.cmake @ONLY)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include" DESTINATION regard ${in_package})
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/regardConfig.cmake" "${PROJECT_BINARY_DIR}/regardConfigVersion.cmake"
        DESTINATION regard/lib/cmake/regard ${in_package})

add_subdirectory(xla)
add_subdirectory(native)
