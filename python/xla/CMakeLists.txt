# A library of its own, so that libregard exports the C ABI alone.
add_library(regard_xla MODULE call.cpp handler.cpp)
regard_compile_as_one(regard_xla)
target_link_libraries(regard_xla PRIVATE regard regard_settings)
set_target_properties(regard_xla PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS regard_xla DESTINATION regard/lib OPTIONAL ${in_package})
