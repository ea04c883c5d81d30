// The part of CUPTI that PyTorch's and JAX's profilers use. Programs reach it by cli/cupti_shim.c.
#pragma once

// For a name that is not supported it logs that, and returns a function that refuses.
void *cupti_function(const char *name);
