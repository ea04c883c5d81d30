#pragma once
#include <stdbool.h>

// Hooks every site without changing code, or sets the error text. `with_runtime` adds the calls of
// the shared runtimes that are loaded. Call it once.
bool reloc_install(bool with_runtime);
