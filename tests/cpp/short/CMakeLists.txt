regard_test(short SOURCES short_test.cpp LIBRARIES regard_conformance regard_emulated)
