// The files and values that people write. The input is a byte that picks the parser, and its text.
#include <fcntl.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/config.h"
#include "base/quantities.h"
#include "fuzz.h"
#include "net/auth/token_store.h"
#include "server/state/tenants_file.h"

enum parser {
    CLIENT_CONFIG,
    TOKEN_STORE,
    SERVER_CONFIG,
    SIZE,
    DURATION,
    PARSER_COUNT
};

static const char *const links[] = {"culvert/config", TOKEN_STORE_FILE};
static struct state state = {"/tmp/culvert-fuzz-XXXXXX"};
static int folder;
static int file; // which each link leads to
static char file_path[32];

// NOLINTNEXTLINE(*reserved-identifier,cert-dcl*): the linker's name
struct passwd *__wrap_getpwnam(const char *name) // the real one may ask a directory on the network
{
    static struct passwd alice = {.pw_uid = 1000};
    return strcmp(name, "alice") == 0 ? &alice : NULL;
}

static void remove_folder(void)
{
    for (size_t i = 0; i < COUNT_OF(links); i++)
        unlinkat(folder, links[i], 0);
    unlinkat(folder, "culvert", AT_REMOVEDIR);
    rmdir(state.folder);
}

void fuzz_prepare(void)
{
    file = memfd_create("text", MFD_CLOEXEC);
    snprintf(file_path, sizeof file_path, "/proc/self/fd/%d", file);
    REQUIRE(mkdtemp(state.folder));
    folder = open(state.folder, O_DIRECTORY | O_CLOEXEC);
    atexit(remove_folder);
    REQUIRE(mkdirat(folder, "culvert", S_IRWXU) == 0);
    for (size_t i = 0; i < COUNT_OF(links); i++)
        REQUIRE(symlinkat(file_path, folder, links[i]) == 0);
    setenv("XDG_CONFIG_HOME", state.folder, 1);
    setenv("HOME", state.folder, 1);
}

void fuzz_write_seeds(void)
{
    static const uint16_t wide[] = u"\ufeffserver=\u00e9\U0001f600\r\n";
    seed_text(CLIENT_CONFIG, "server = \"tls://a:1\" # one\ntoken: abc\ninsecure = no\n");
    seed_text(CLIENT_CONFIG, "\xef\xbb\xbf; two\r\nToken_File = ~/token\r\n");
    seed_add_byte(CLIENT_CONFIG);
    seed_add(wide, sizeof wide - sizeof *wide);
    seed_end();
    seed_text(
        TOKEN_STORE,
        "culvert tokens 1\nsha256=00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
        " tenant=alice created=2026-01-31T12:00:00Z revoked=2026-02-01T08:30:00Z\n");
    seed_text(SERVER_CONFIG, "[default]\nmemory = 1GiB ; each\npinned: 256m\nclients = 4\n");
    seed_text(SERVER_CONFIG, "[tenant a]\r\nusers = alice, 1001\r\nshare = 3\r\noperator = yes\r\n"
                             "[Tenant b]\nsocket = /b.sock\ndevices = 0,GPU-1a\n[tenant c]\n");
    seed_text(SIZE, "1.5 GiB");
    seed_text(SIZE, "18446744073709551615");
    seed_text(DURATION, "1h30.5m");
    seed_text(DURATION, "106751 days");
}

static void expect_explained(const struct problem *problem)
{
    REQUIRE(strstr(problem->text, "line ") || strstr(problem->text, "cannot read"));
}

static void try_client_config(void)
{
    static struct config config;
    struct problem problem;
    if (!config_load(&config, &problem)) {
        expect_explained(&problem);
        return;
    }
    REQUIRE(!*config.token_file || (*config.token_file == '/' && !*config.token));
    REQUIRE(strlen(config.server) < sizeof config.server && !strpbrk(config.server, "\r\n"));
}

static void try_token_store(void)
{
    struct token_store store;
    struct problem problem;
    if (!token_store_read(&state, &store, &problem))
        expect_explained(&problem);
    for (size_t i = 0; i < store.count; i++) {
        const struct token_record *record = &store.records[i];
        REQUIRE(tenant_is_valid(record->tenant) && !strchr(record->tenant, '/'));
        REQUIRE(*record->created && strlen(record->created) < sizeof record->created);
    }
    free(store.records);
}

static void try_server_config(void)
{
    static const struct allowance defaults = {.share = 1};
    struct policy policy;
    struct problem problem;
    if (!policy_read(file_path, &policy, &problem)) {
        expect_explained(&problem);
        return;
    }
    for (size_t i = 0; i < policy.count; i++) {
        const struct section *section = &policy.sections[i];
        struct allowance allowance = policy_allowance(&policy, section->tenant, &defaults);
        REQUIRE(*section->tenant && *section->tenant != '.' && !strchr(section->tenant, '/'));
        REQUIRE(allowance.share >= 1 && allowance.share <= SHARE_LIMIT);
        REQUIRE(strlen(allowance.devices) < sizeof allowance.devices);
        // No socket belongs to two tenants.
        REQUIRE(!*section->socket || policy_socket_owner(&policy, section->socket) == section);
    }
    policy_free(&policy);
}

static void try_size(const char *text)
{
    uint64_t bytes;
    uint64_t again;
    char spelled[32];
    if (!size_parse(text, &bytes))
        return;
    REQUIRE(!strchr(text, '-'));
    snprintf(spelled, sizeof spelled, "%" PRIu64, bytes);
    REQUIRE(size_parse(spelled, &again) && again == bytes);
}

void fuzz_try(struct input input)
{
    enum parser parser = input_byte(&input) % PARSER_COUNT;
    char *text = input_text(input);
    int64_t ns;
    if (parser < SIZE)
        REQUIRE(pwrite(file, input.bytes, input.size, 0) == (ssize_t)input.size &&
                ftruncate(file, (off_t)input.size) == 0);
    if (parser == CLIENT_CONFIG)
        try_client_config();
    else if (parser == TOKEN_STORE)
        try_token_store();
    else if (parser == SERVER_CONFIG)
        try_server_config();
    else if (parser == SIZE)
        try_size(text);
    else
        REQUIRE(!duration_parse(text, &ns) || ns >= 0);
    free(text);
}
