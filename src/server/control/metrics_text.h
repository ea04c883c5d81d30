// The metrics, in version 0.0.4 of Prometheus's text format.
#pragma once
#include <stdbool.h>
#include <stdio.h>

#define METRICS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

// False if memory is short.
bool metrics_write(FILE *out);
