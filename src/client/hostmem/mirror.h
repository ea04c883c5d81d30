// Keeps mirrored ranges equal to their files: changes go out before work, and come back after it.
#pragma once
#include "base/spans.h"

void mirrors_push(void);
void mirrors_pull(void);

// The same for memory that graphs may be copying, which is otherwise left alone.
void mirrors_push_loans(struct span bytes);

// For registered memory, whose flags a kernel and a thread may be polling.
void mirrors_start_polling(void);
