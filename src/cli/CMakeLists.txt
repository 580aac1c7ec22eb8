add_executable(regard_cli bench.cpp check.cpp explain.cpp flags.cpp info.cpp json.cpp main.cpp request.cpp)
target_link_libraries(regard_cli PRIVATE regard_conformance regard)
target_compile_options(regard_cli PRIVATE -Og)  # nothing here is hot, so it need not be slow to build
regard_compile_as_one(regard_cli)

# It looks for the library beside itself, so the two can be copied anywhere. Installing adds a path.
set_target_properties(regard_cli PROPERTIES
  OUTPUT_NAME regard
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/src"
  BUILD_RPATH "$ORIGIN"
  INSTALL_RPATH "$ORIGIN")
