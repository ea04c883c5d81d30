// Small text files, as editors and shells on any system save them.
#pragma once
#include <stddef.h>

// Returns the text in UTF-8, with "\n" for every kind of line end and with no byte-order mark; the
// caller frees it. Else NULL with errno set: EFBIG past `limit` bytes, EILSEQ if it is not text.
char *text_file_read(const char *path, size_t limit);

// As strerror, in words that fit the failures above.
const char *text_file_error(int error);

// Cuts the white space off both ends, in place.
char *text_trim(char *text);
