// Picks values out of the JSON that a container runtime gives its hooks. A value is a pointer to
// its first character. Each function takes NULL, and returns it for what is absent or malformed.
// The hook needs only three strings, and so spares every client a library for them.
#pragma once

const char *json_member(const char *object, const char *name);

const char *json_first(const char *array);
const char *json_next(const char *element);

// Decodes a string, which the caller frees.
char *json_string(const char *value);
