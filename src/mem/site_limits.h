// Shared with thunks.S.
#pragma once
#define SITE_LIMIT 256
#define SITE_BYTES 72
#define THUNK_BYTES 32
