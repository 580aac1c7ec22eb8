regard_test(conformance ALSO arm sanitized SOURCES backends_test.cpp LIBRARIES regard_conformance regard)
target_compile_definitions(conformance_test PRIVATE "REGARD_UNDER_EMULATION=$<BOOL:${CMAKE_CROSSCOMPILING}>")

regard_test(accuracy SOURCES accuracy_test.cpp fused_model.cpp planted_faults_test.cpp
  LIBRARIES regard_conformance regard)
# At -O2, g++ 12.2 drops the mask by which the model truncates a float.
set_source_files_properties(fused_model.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_link_options(accuracy_test PRIVATE "LINKER:--wrap=regard_forward,--wrap=regard_backward")
