# A wheel is built against NVIDIA's own wheels, so that it needs no toolkit. pip puts their folder in the prefixes.
find_path(CUDA_INCLUDE cuda.h PATHS ${CMAKE_PREFIX_PATH} PATH_SUFFIXES nvidia/cu13/include NO_DEFAULT_PATH)
