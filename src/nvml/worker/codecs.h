// The worker's half of the codecs that api/nvml/README.md lists.
#pragma once
#include "nvml/layouts.h"
#include "protocol/request.h"

void *take_handle(struct request *request, enum handle_kind kind);

void *take_new_handle(struct request *request, enum handle_kind kind);
void give_new_handle(struct request *request, int outcome, const void *output,
                     enum handle_kind kind);

char *take_text(struct request *request, size_t length);
void give_text(struct request *request, int outcome, const char *text, size_t length);

void *take_versioned(struct request *request);
void give_versioned(struct request *request, int outcome, const void *record);

void *take_whole_list(struct request *request, const unsigned *count, size_t unit);
void give_whole_list(struct request *request, int outcome, const void *list, const unsigned *count,
                     size_t unit);
