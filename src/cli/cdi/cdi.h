// Giving containers a GPU through the Container Device Interface.
#pragma once
#include <stdio.h>

#include "base/log.h"
#include "net/auth/token_store.h"
#include "protocol/address.h"
#include "protocol/install.h"

#define CDI_KIND "culvert.dev/gpu"

// Where things are in a container.
#define CDI_PREFIX "/opt/culvert"
#define CDI_LIBRARIES CDI_PREFIX "/" CLIENT_FOLDER
#define CDI_SCRATCH CDI_PREFIX "/loader"
#define CDI_SOCKET_FOLDER "/run/culvert"

struct cdi_device {
    char name[TENANT_BYTES];
    char folder[PATH_MAX];
    char socket[sizeof((struct sockaddr_un *)0)->sun_path]; // its name in the folder
};

// What a spec takes from the host. Paths are absolute and in UTF-8.
struct cdi_spec {
    char program[PATH_MAX];
    char libraries[PATH_MAX];
    char gateway[PATH_MAX];
    char bundled[PATH_MAX];    // for the gateway; only a release has it
    char nvidia_smi[PATH_MAX]; // or empty
    struct cdi_device *devices;
    size_t device_count;
};

void cdi_spec_write(const struct cdi_spec *spec, FILE *out);

// Leads a new container's loader to culvert's libraries. The runtime's state is on standard input.
bool cdi_hook(struct problem *problem);
