regard_library_part(regard_capi regard.cpp)
target_compile_definitions(regard_capi PRIVATE REGARD_VERSION="${PROJECT_VERSION}")
