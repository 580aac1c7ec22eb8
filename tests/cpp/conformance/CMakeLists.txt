regard_test(conformance ALSO arm sanitized SOURCES backends_test.cpp LIBRARIES regard_conformance regard)
target_compile_definitions(conformance_test PRIVATE "REGARD_UNDER_EMULATION=$<BOOL:${CMAKE_CROSSCOMPILING}>")

regard_test(accuracy SOURCES accuracy_test.cpp fused_model.cpp planted_faults_test.cpp
  LIBRARIES regard_conformance regard)
target_link_options(accuracy_test PRIVATE "LINKER:--wrap=regard_forward,--wrap=regard_backward")
