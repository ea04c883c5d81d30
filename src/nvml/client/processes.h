#pragma once
#include "nvml/private_calls.h"

// One of the calls that list running processes.
typedef nvmlReturn_t process_lister(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos);

// For a caller whose array has another layout: `convert` fills each of its entries.
nvmlReturn_t
list_processes_as(process_lister *list, nvmlDevice_t device, unsigned *count, void *entries,
                  void (*convert)(const nvmlProcessInfo_t *info, void *entries, unsigned index));
