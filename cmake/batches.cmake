# Most of the time to compile a file goes into torch's headers and the templates that they bring. So
# sources are compiled in batches, each one generated file that includes those of a few folders.
# Names that are local to a file must therefore differ within its batch.
#
# CMake's own unity builds write absolute paths, with which no other checkout hits the compiler cache.
#
#   refleet_batch(target name [LEVEL 1] [ROOT folder] FOLDERS folder... [EXCEPT file...])
#
# LEVEL replaces a release build's -O3. FOLDERS and EXCEPT are relative to ROOT (default: src/), which
# must be on the target's include path.
function(refleet_batch target name)
  cmake_parse_arguments(PARSE_ARGV 2 batch "" "LEVEL;ROOT" "FOLDERS;EXCEPT")
  if(NOT batch_ROOT)
    set(batch_ROOT ${PROJECT_SOURCE_DIR}/src)
  endif()
  list(TRANSFORM batch_FOLDERS REPLACE ".+" "${batch_ROOT}/\\0/*.cpp")
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${batch_ROOT} ${batch_FOLDERS})
  list(REMOVE_ITEM sources ${batch_EXCEPT} "")
  list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" text ${sources})
  set(file ${CMAKE_CURRENT_BINARY_DIR}/batches/${name}.cpp)
  file(CONFIGURE OUTPUT ${file} CONTENT "${text}" @ONLY)
  target_sources(${target} PRIVATE ${file})
  # GCC takes a type in an included file's unnamed namespace for one in a header.
  set(options $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  if(DEFINED batch_LEVEL)
    list(APPEND options $<$<CONFIG:Release>:-O${batch_LEVEL}>)
  endif()
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()
