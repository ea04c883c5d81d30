// The client's config file, whose lines are KEY = VALUE. Flags and the environment come before it.
#pragma once
#include <limits.h>
#include <stddef.h>

#include "base/log.h"

#define SERVER_LIST_BYTES 4096
#define TOKEN_LIST_BYTES 16384

// A value that the file does not give is empty.
struct config {
    char path[PATH_MAX];
    char server[SERVER_LIST_BYTES];
    char token[TOKEN_LIST_BYTES];
    char token_file[PATH_MAX]; // absolute
    char insecure[8];
};

// Having no file is no failure. A problem never quotes a value, which may be a secret.
bool config_load(struct config *config, struct problem *problem);

// CULVERT_SERVER, else the file's server, else "".
bool config_server(char *address, size_t capacity, struct problem *problem);

// Cuts a trimmed line of any such file into its key and its bare value, which are null for a
// comment or a blank. Returns NULL, or what is wrong and how to mend it.
const char *config_split(char *line, char **key, char **value);
