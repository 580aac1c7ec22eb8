# The limited API of 3.11, so that one wheel serves every later Python. The C library builds without it.
find_package(Python 3.11 COMPONENTS Interpreter Development.SABIModule)
if(NOT Python_FOUND AND NOT SKBUILD)
  return()
elseif(NOT Python_FOUND)
  message(FATAL_ERROR "Python's headers are missing; Debian and Ubuntu have them in python3-dev")
endif()

Python_add_library(regard_native MODULE USE_SABI 3.11 WITH_SOABI module.cpp)
target_include_directories(regard_native SYSTEM PRIVATE "${PROJECT_SOURCE_DIR}/third_party")
target_link_libraries(regard_native PRIVATE regard regard_settings)
set_target_properties(regard_native PROPERTIES OUTPUT_NAME _native INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS regard_native DESTINATION regard ${in_package})
