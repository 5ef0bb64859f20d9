# Older GCCs drop the stores that shape AMX's registers, and llama.cpp's first prompt then ends in an
# illegal instruction. This keeps them, in that one file. It is included by ggml's project().
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14)
    cmake_language(
        DEFER CALL set_source_files_properties src/ggml-cpu/amx/mmq.cpp
        DIRECTORY src PROPERTIES COMPILE_OPTIONS "-fno-tree-dse;-fno-dse")
endif()
