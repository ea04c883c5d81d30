#pragma once
#include <stdbool.h>

// Patches the code of every site, or of none and sets the error text. Call it once.
bool bistro_install(void);
