add_library(tokenizers MODULE EXCLUDE_FROM_ALL encoding.cpp normalizing.cpp)
set_target_properties(
    tokenizers PROPERTIES
    OUTPUT_NAME llamaloom-tokenizers CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
llamaloom_publish(tokenizers)
