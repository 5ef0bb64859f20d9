# Wraps the unpatched ggml tree that GGML_SOURCE names. native.py drives it.
cmake_minimum_required(VERSION 3.21)
project(llamaloom C CXX)

# Each library ships as one file, with no trace of this folder in it.
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(APPLE)
    set(CMAKE_INSTALL_RPATH "@loader_path")
elseif(UNIX)
    set(CMAKE_INSTALL_RPATH "$ORIGIN")
    # Bind at load, and to ourselves first: another ggml in the process must not get our calls.
    add_link_options("LINKER:-Bsymbolic-functions" "LINKER:-z,now")
endif()

add_subdirectory("${GGML_SOURCE}" ggml EXCLUDE_FROM_ALL)

# Other packages ship a libggml-base too, and the loader would take theirs for ours.
set_target_properties(ggml-base PROPERTIES OUTPUT_NAME llamaloom-ggml-base)
set_target_properties(ggml PROPERTIES OUTPUT_NAME llamaloom-ggml)

# Tells native.py where a target's library is.
function(llamaloom_publish target)
    file(GENERATE OUTPUT "${CMAKE_BINARY_DIR}/files/${target}" CONTENT "$<TARGET_FILE:${target}>")
endfunction()

# Declares a library that ships with each CPU variant that has the features `needs`, unless one
# declared before it does.
file(WRITE "${CMAKE_BINARY_DIR}/companions.txt" "")
function(llamaloom_companion target needs)
    llamaloom_publish(${target})
    file(APPEND "${CMAKE_BINARY_DIR}/companions.txt" "${target};${needs}\n")
endfunction()

if(EXISTS "${CMAKE_SOURCE_DIR}/own/CMakeLists.txt")
    add_subdirectory(own)
endif()

if(EXISTS "${CMAKE_SOURCE_DIR}/declarations.c")
    add_library(declarations OBJECT declarations.c)
    target_include_directories(declarations PRIVATE "${GGML_SOURCE}/include")
    set_target_properties(declarations PROPERTIES C_STANDARD 11)
    if(NOT MSVC)
        # Nothing hot is in these, and optimizing them is much of core's build.
        set(unused gguf.cpp ggml-opt.cpp)
        list(TRANSFORM unused PREPEND "${GGML_SOURCE}/src/")
        set_source_files_properties(
            ${unused} TARGET_DIRECTORY ggml-base PROPERTIES COMPILE_OPTIONS -O0)
    endif()
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # The ggml-base that runs is core's. A backend needs only its name, so an empty one will do.
    file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
    set_target_properties(ggml-base PROPERTIES SOURCES "${CMAKE_BINARY_DIR}/empty.c")
    target_link_options(ggml-base INTERFACE "LINKER:--no-as-needed")
elseif(NOT MSVC)
    target_compile_options(ggml-base PRIVATE -O0)
endif()

# The baseline variant, where a better one is built for this very machine.
if(LLAMALOOM_FALLBACK AND NOT MSVC)
    target_compile_options(${LLAMALOOM_FALLBACK} PRIVATE -Og)
endif()

set(variants "")
foreach(target ggml-base ggml ${GGML_AVAILABLE_BACKENDS})
    llamaloom_publish(${target})
    if(TARGET ${target}-feats)
        # ggml's own test of whether a CPU can run this variant, without the variant.
        add_library(${target}-score MODULE $<TARGET_OBJECTS:${target}-feats>)
        set_target_properties(${target}-score PROPERTIES LINKER_LANGUAGE CXX)
        target_compile_options(${target}-feats PRIVATE $<$<NOT:$<BOOL:${MSVC}>>:-O0>)
        llamaloom_publish(${target}-score)
        # Parsing these is most of the work for most of a variant's files.
        set(headers algorithm array cmath memory string vector)
        if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
            list(APPEND headers immintrin.h)
        endif()
        if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
            list(TRANSFORM headers REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
            target_precompile_headers(${target} PRIVATE ${headers})
        endif()
        get_target_property(features ${target}-feats COMPILE_DEFINITIONS)
        string(APPEND variants "${target};${features}\n")
    endif()
endforeach()
file(WRITE "${CMAKE_BINARY_DIR}/variants.txt" "${variants}")
