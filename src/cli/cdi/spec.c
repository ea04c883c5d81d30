// The text of a spec. It keeps to CDI 0.5.0, the newest that Podman 4.3 reads.
#include <unistd.h>

#include "base/settings.h"
#include "base/text.h"
#include "cli/cdi/cdi.h"
#include "protocol/gateway_launch.h"

#define HOOK_TIMEOUT_S 60
#define READ_ONLY "\"options\": [\"bind\", \"ro\", \"nosuid\", \"nodev\"]"
#define INERT "\"options\": [\"bind\", \"ro\", \"nosuid\", \"nodev\", \"noexec\"]"

static void write_mount(FILE *out, const char *before, const char *host, const char *container,
                        const char *options)
{
    fprintf(out, "%s{\"hostPath\": \"", before);
    text_print(out, host, TEXT_JSON);
    fprintf(out, "\", \"containerPath\": \"%s\", %s}", container, options);
}

// The folder outlasts the socket, which each start of the server makes anew.
static void write_device(FILE *out, const struct cdi_device *device)
{
    fprintf(out,
            "    {\n"
            "      \"name\": \"%s\",\n"
            "      \"containerEdits\": {\n"
            "        \"env\": [\"%s=unix:" CDI_SOCKET_FOLDER "/",
            device->name, settings[SETTING_SERVER].name);
    text_print(out, device->socket, TEXT_JSON);
    write_mount(out, "\"],\n        \"mounts\": [\n          ", device->folder, CDI_SOCKET_FOLDER,
                INERT);
    fputs("\n        ]\n      }\n    }", out);
}

static void write_mounts(FILE *out, const struct cdi_spec *spec)
{
    const char *next = ",\n      ";
    write_mount(out, "      ", spec->libraries, CDI_LIBRARIES, READ_ONLY);
    write_mount(out, next, spec->gateway, CDI_PREFIX "/" GATEWAY_PROGRAM, READ_ONLY);
    if (access(spec->bundled, F_OK) == 0)
        write_mount(out, next, spec->bundled, CDI_PREFIX "/" BUNDLED_FOLDER, READ_ONLY);
    if (*spec->nvidia_smi)
        write_mount(out, next, spec->nvidia_smi, "/usr/bin/nvidia-smi", READ_ONLY);
    // With nodev it can be seen but not opened. A rootless engine could not make a node.
    write_mount(out, next, "/dev/null", "/dev/nvidiactl", INERT);
    write_mount(out, next, "tmpfs", CDI_SCRATCH,
                "\"type\": \"tmpfs\", "
                "\"options\": [\"nosuid\", \"nodev\", \"noexec\", \"mode=755\", \"size=64m\"]");
}

void cdi_spec_write(const struct cdi_spec *spec, FILE *out)
{
    fputs("{\n"
          "  \"cdiVersion\": \"0.5.0\",\n"
          "  \"kind\": \"" CDI_KIND "\",\n"
          "  \"devices\": [",
          out);
    for (size_t i = 0; i < spec->device_count; i++) {
        fputs(i ? ",\n" : "\n", out);
        write_device(out, &spec->devices[i]);
    }
    // "void" keeps NVIDIA's runtime from adding the real driver too.
    fputs("\n  ],\n"
          "  \"containerEdits\": {\n"
          "    \"env\": [\"NVIDIA_VISIBLE_DEVICES=void\", \"TRITON_LIBCUDA_PATH=" CDI_LIBRARIES
          "\"],\n"
          "    \"mounts\": [\n",
          out);
    write_mounts(out, spec);
    fputs("\n    ],\n"
          "    \"hooks\": [\n"
          "      {\"hookName\": \"createContainer\", \"path\": \"",
          out);
    text_print(out, spec->program, TEXT_JSON);
    fprintf(out,
            "\", \"args\": [\"culvert\", \"cdi\", \"hook\"], \"timeout\": %d}\n"
            "    ]\n"
            "  }\n"
            "}\n",
            HOOK_TIMEOUT_S);
}
