import ctypes as c

cuda, handle, size = c.CDLL("libcuda.so.1"), c.c_void_p(), c.c_size_t()
assert not (cuda.cuInit(0) or cuda.cuCtxCreate_v2(c.byref(handle), 0, 0))
assert not cuda.cuModuleLoadData(c.byref(handle), b".version 7.0\n// stored\n")
assert not cuda.cuDeviceTotalMem_v2(c.byref(size), 0)
print(size.value >> 20)
