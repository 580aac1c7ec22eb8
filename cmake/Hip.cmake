# Kernels for AMD GPUs. Plain clang compiles them, and the library opens HIP's runtime only when it runs.

set(REGARD_HIP_ARCHITECTURES "gfx90a;gfx942;gfx950;gfx1100;gfx1201" CACHE STRING
    "AMD architectures that get machine code of the tile back end")

set(rocm /opt/rocm)
if(DEFINED ENV{ROCM_PATH})
  set(rocm "$ENV{ROCM_PATH}")
endif()

function(regard_llvm_directory directory compiler)
  file(REAL_PATH "${compiler}" compiler)
  cmake_path(GET compiler PARENT_PATH ${directory})
  return(PROPAGATE ${directory})
endfunction()

function(regard_validate_hip_compiler is_valid compiler)
  execute_process(COMMAND "${compiler}" -dumpversion OUTPUT_VARIABLE version ERROR_QUIET)
  regard_llvm_directory(llvm "${compiler}")
  if(NOT version VERSION_GREATER_EQUAL 20 OR NOT EXISTS "${llvm}/ld.lld")
    set(${is_valid} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Many machines have clang and no AMD GPU, so AUTO goes by ROCm.
if(REGARD_TILE_HIP STREQUAL "AUTO" AND NOT EXISTS "${rocm}/lib/libamdhip64.so")
  set(REGARD_TILE_HIP OFF)
endif()
if(NOT REGARD_TESTS)
  set(REGARD_HIP_TESTS OFF)
endif()

set(hip_is_found OFF)
if(REGARD_TILE_HIP OR REGARD_HIP_TESTS)
  find_program(REGARD_HIP_COMPILER NAMES clang++-22 clang++-21 clang++-20 clang++ NAMES_PER_DIR
    HINTS "${rocm}/llvm/bin" VALIDATOR regard_validate_hip_compiler DOC "clang++ for AMD kernels")
  find_package(ZLIB)
  if(EXISTS "${REGARD_HIP_COMPILER}" AND ZLIB_FOUND)
    set(hip_is_found ON)
    regard_llvm_directory(REGARD_LLVM_BIN "${REGARD_HIP_COMPILER}")
  endif()
endif()
foreach(switch TILE_HIP HIP_TESTS)
  regard_resolve_switch(${switch} ${hip_is_found} "install clang and lld 20 or later, and zlib's headers")
endforeach()

# Compiles and links `sources` for one architecture.
function(regard_hip_code_object output architecture sources)
  if(architecture MATCHES "^gfx(90a|942|950)$")
    set(generation CDNA)
  elseif(architecture MATCHES "^gfx11[05][0-9]$")
    set(generation RDNA3)
  elseif(architecture MATCHES "^gfx120[0-9]$")
    set(generation RDNA4)
  else()
    message(FATAL_ERROR "REGARD_HIP_ARCHITECTURES names ${architecture}, but the kernels need the matrix "
      "instructions of gfx90a, gfx942, gfx950, gfx11xx or gfx120x")
  endif()
  set(objects "")
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE name)
    string(MAKE_C_IDENTIFIER "${name}" stem)
    set(object "${output}.${stem}.o")
    list(APPEND objects "${object}")
    add_custom_command(OUTPUT "${object}" DEPENDS "${source}" DEPFILE "${object}.d" VERBATIM
      COMMENT "Compiling ${name} for ${architecture}"
      COMMAND "${REGARD_HIP_COMPILER}" -x hip -std=c++20 -O3 -fno-strict-aliasing
        -Wall -Wextra -Wno-missing-field-initializers
        --offload-arch=${architecture} --offload-device-only --no-gpu-bundle-output -fhip-emit-relocatable
        -nogpuinc -nogpulib -mcode-object-version=5 -mcumode -DREGARD_${generation}
        "-I${PROJECT_SOURCE_DIR}/include" "-I${PROJECT_SOURCE_DIR}/src"
        -Xclang -dependency-file -Xclang "${object}.d" -Xclang -MT -Xclang "${object}"  # -MD ignores device code
        -c "${source}" -o "${object}")
  endforeach()
  add_custom_command(OUTPUT "${output}" "${output}.gz" DEPENDS ${objects} VERBATIM
    COMMENT "Linking the kernels for ${architecture}"
    COMMAND "${REGARD_LLVM_BIN}/ld.lld" --shared --no-undefined ${objects} -o "${output}"
    COMMAND gzip --best --force --keep --no-name "${output}")
endfunction()

# regard_hip_kernels(NAME ARCHITECTURE...) is a component that defines hip::code_objects(), compiled from the
# global property REGARD_HIP_KERNEL_SOURCES. The files are <binary dir>/<name>/<architecture>.hsaco.
function(regard_hip_kernels name)
  if(NOT ARGN)
    message(FATAL_ERROR "REGARD_HIP_ARCHITECTURES is empty; name one, such as gfx942")
  endif()
  set(architectures ${ARGN})
  list(REMOVE_DUPLICATES architectures)
  get_property(sources GLOBAL PROPERTY REGARD_HIP_KERNEL_SOURCES)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  foreach(architecture IN LISTS architectures)
    set(code_object "${folder}/${architecture}.hsaco")
    regard_hip_code_object("${code_object}" ${architecture} "${sources}")
    set_property(GLOBAL APPEND PROPERTY REGARD_HIP_CODE_OBJECTS "${code_object}")
    list(APPEND archives "${code_object}.gz")
    string(APPEND code_objects " X(${architecture}, \"${code_object}.gz\")")
  endforeach()
  configure_file("${PROJECT_SOURCE_DIR}/src/arch/hip/embedded.cpp.in" "${folder}/embedded.cpp" @ONLY)
  set_source_files_properties("${folder}/embedded.cpp" PROPERTIES OBJECT_DEPENDS "${archives}")
  regard_component(${name} "${folder}/embedded.cpp")
endfunction()
