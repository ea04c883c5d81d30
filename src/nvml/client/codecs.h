// The client's half of the codecs that api/nvml/README.md lists.
#pragma once
#include "nvml/client/connection.h"
#include "nvml/layouts.h"

void put_handle(struct call *call, const void *handle, enum handle_kind kind);

void put_new_handle(struct call *call, const void *output, enum handle_kind kind);
void got_new_handle(struct call *call, void *output, enum handle_kind kind);

void put_text(struct call *call, const char *text, size_t length);
void got_text(struct call *call, char *text, size_t length);

void put_versioned(struct call *call, const void *record);
void got_versioned(struct call *call, void *record);

void put_whole_list(struct call *call, const void *list, const unsigned *count, size_t unit);
void got_whole_list(struct call *call, void *list, const unsigned *count, size_t unit);
