// A child of fork() gets a private copy of registered memory, as it does natively.
#pragma once

void forks_watch(void);
