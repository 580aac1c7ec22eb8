# `cmake --install`: the library, its headers, and what find_package(regard) and pkg-config read.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/regard")
set(pkgconfig_dir "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

install(TARGETS regard EXPORT regard INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/regard" TYPE INCLUDE)

# The library needs nothing at build time, so its exported target is the whole of the configuration.
install(EXPORT regard NAMESPACE regard:: FILE regardConfig.cmake DESTINATION "${config_dir}")
write_basic_package_version_file(regardConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/regardConfigVersion.cmake" DESTINATION "${config_dir}")

# Paths are relative to the file itself, so that it is right under any --prefix.
file(RELATIVE_PATH include_from_lib "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file("${CMAKE_CURRENT_LIST_DIR}/regard.pc.in" regard.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/regard.pc" DESTINATION "${pkgconfig_dir}")

if(TARGET regard_cli)
  file(RELATIVE_PATH lib_from_bin "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_property(TARGET regard_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${lib_from_bin}")
  install(TARGETS regard_cli)
endif()
