#include "mem/setup.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "base/log.h"
#include "mem/bistro.h"
#include "mem/events.h"
#include "mem/ledger.h"
#include "mem/options.h"
#include "mem/reloc.h"
#include "mem/sites.h"
#include "tables/export_tables.h"

static struct setup setup;

// Hooks are never removed, so the object that holds them must outlast a dlclose.
static void stay_loaded(void)
{
    Dl_info self;
    if (dladdr(&setup, &self) && !dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE))
        dlerror(); // it is the program itself
}

static const struct culvert_table *find_culvert_table(void)
{
    CUuuid id;
    const void *table = NULL;
    memcpy(&id, CULVERT_TABLE_ID, sizeof id);
    return driver.export_table(&table, &id) ? NULL : table;
}

// Culvert's entry code is left as it is, for others to patch.
static bool redirect_sites(const struct culvert_table *table)
{
    if (!sites_add_exported(driver.library, driver_calls))
        return false;
    for (struct site *site = sites; site < sites + site_count; site++)
        if (!(site->traits & FINDS_FUNCTIONS) &&
            table->redirect(site->symbol, site_thunk(site), &site->original))
            return FAIL(false,
                        "culvert's driver cannot redirect %s; use the libculvert-mem of its "
                        "own release",
                        site->symbol);
    return true;
}

static void add_cause(const char *mode)
{
    size_t used = strlen(setup.why_no_hooks);
    snprintf(setup.why_no_hooks + used, sizeof setup.why_no_hooks - used, "%s%s%s%s",
             used ? "; " : "", mode, *mode ? ": " : "", culvert_mem_error());
}

static enum culvert_mem_hooks install_hooks(const struct options *options)
{
    if (!options->modes[0]) {
        error_set("CULVERT_MEM_HOOKS=none; set it to bistro or reloc");
        add_cause("");
        return CULVERT_MEM_HOOKS_NONE;
    }
    const struct culvert_table *table = find_culvert_table();
    if (table && redirect_sites(table))
        return CULVERT_MEM_HOOKS_CULVERT;
    if (table || !sites_add_exported(driver.library, driver_calls) ||
        !sites_add_unexported(driver_calls)) {
        add_cause("");
        return CULVERT_MEM_HOOKS_NONE;
    }
    for (unsigned i = 0; i < options->mode_count && options->modes[i]; i++) {
        enum culvert_mem_hooks mode = options->modes[i];
        if (mode == CULVERT_MEM_HOOKS_BISTRO ? bistro_install()
                                             : reloc_install(options->runtime_hooks))
            return mode;
        add_cause(hook_mode_names[mode]);
    }
    return CULVERT_MEM_HOOKS_NONE;
}

static void set_up(void)
{
    struct options options = options_read();
    setup.cache_is_required = options.cache == CACHE_YES;
    stay_loaded();
    if (driver_load()) {
        setup.hooks = install_hooks(&options);
        driver_bind_ipc();
    } else {
        add_cause("");
    }
    setup.caches_types = setup.hooks && options.cache != CACHE_NO;
    if (setup.hooks) {
        CUcontext context;
        if (driver.current_context(&context) == CUDA_ERROR_NOT_INITIALIZED)
            ledger_set_complete();
        log_info("memory hooks: %s, at %u entry points",
                 setup.hooks < HOOK_MODE_COUNT ? hook_mode_names[setup.hooks] : "culvert's own",
                 site_count);
        return;
    }
    // Neither a machine without a GPU nor the user's own choice is worth a warning.
    bool is_news = setup.cache_is_required || (driver.library && options.modes[0]);
    log_line(is_news && options.cache != CACHE_NO ? LOG_WARN : LOG_INFO,
             "memory types and registrations are not cached: %s", setup.why_no_hooks);
}

const struct setup *setup_once(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    return &setup;
}

enum culvert_mem_status culvert_mem_init(void)
{
    if (setup_once()->hooks || !setup.cache_is_required)
        return CULVERT_MEM_OK;
    return FAIL(CULVERT_MEM_NO_HOOKS, "CULVERT_MEM_CACHE=yes needs hooks: %s", setup.why_no_hooks);
}

enum culvert_mem_hooks culvert_mem_hooks_in_use(void)
{
    return setup_once()->hooks;
}

enum culvert_mem_status culvert_mem_subscribe(culvert_mem_listener *listener, void *user)
{
    if (!listener)
        return FAIL_NULL("the listener");
    if (!setup_once()->hooks)
        return FAIL(CULVERT_MEM_NO_HOOKS, "there are no memory events: %s", setup.why_no_hooks);
    return events_subscribe(listener, user);
}
