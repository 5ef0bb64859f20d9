# One library for each instruction set, from one source. buildkit compiles those that are wanted.
if(MSVC)
    return()  # It lacks the vector extensions. ggml's kernels serve there.
endif()

# `needs` has the features of ggml's CPU variants that this library goes with. Best comes first.
function(add_kernels name needs)
    set(target kernels-${name})
    file(GLOB sources CONFIGURE_DEPENDS *.cpp)
    add_library(${target} MODULE EXCLUDE_FROM_ALL ${sources})
    string(TOUPPER ${name} isa)
    target_compile_definitions(${target} PRIVATE LOOM_${isa})
    target_include_directories(${target} PRIVATE "${GGML_SOURCE}/include" "${GGML_SOURCE}/src")
    target_compile_options(
        ${target} PRIVATE -ffp-contract=off -fno-fast-math -fno-math-errno -fno-exceptions ${ARGN})
    set_target_properties(
        ${target} PROPERTIES
        OUTPUT_NAME llamaloom-${target} CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
    llamaloom_companion(${target} "${needs}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
    set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq)
    add_kernels(amx "AVX2;AVX512;AVX512_VNNI;AMX_INT8" ${avx2} ${avx512} -mavx512vnni)
    add_kernels(avx512vnni "AVX2;AVX512;AVX512_VNNI" ${avx2} ${avx512} -mavx512vnni)
    add_kernels(avx512 "AVX2;AVX512" ${avx2} ${avx512})
    add_kernels(avxvnni "AVX2;AVX_VNNI" ${avx2} -mavxvnni)
    add_kernels(avx2 "AVX2" ${avx2})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    add_kernels(neon "DOTPROD" -march=armv8.2-a+dotprod)
endif()
