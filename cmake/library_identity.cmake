# Writes a hash of the library's source under ROOT into OUTPUT, so that cached engines never outlive the code
# that made them.
file(GLOB_RECURSE paths ${ROOT}/src/* ${ROOT}/include/*)
set(identity "")
foreach(path IN LISTS paths)
  file(SHA256 ${path} part)
  string(SHA256 identity "${identity}${part}")
endforeach()
file(WRITE ${OUTPUT} "const char library_identity[] = \"${identity}\";\n")
