# Writes every file under ROOT into OUTPUT as the C table that cuda/compiler.h declares.
file(GLOB_RECURSE paths RELATIVE ${ROOT} ${ROOT}/*.cu ${ROOT}/*.cuh)
set(rows "")
foreach(path IN LISTS paths)
  file(READ ${ROOT}/${path} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND rows "  {\"${path}\", \"${escaped}\"},\n")
endforeach()
list(LENGTH paths count)
file(WRITE ${OUTPUT} "#include \"cuda/compiler.h\"\nconst KernelFile kernel_files[] = {\n${rows}};\n"
                     "const int kernel_file_count = ${count};\n")
