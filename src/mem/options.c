#include "mem/options.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"

#define BLANKS " \t\r\n"

const char *const hook_mode_names[] = {"none", "bistro", "reloc", NULL};

// Moves past the next word and returns its index among `choices`, or -1.
static int take_word(const char **text, const char *const *choices)
{
    const char *word = *text + strspn(*text, BLANKS);
    size_t length = strcspn(word, "," BLANKS);
    *text = word + length + strspn(word + length, BLANKS);
    for (int i = 0; choices[i]; i++)
        if (strlen(choices[i]) == length && strncasecmp(word, choices[i], length) == 0)
            return i;
    return -1;
}

static const char *value_of(const char *name)
{
    const char *value = getenv(name);
    return value && value[strspn(value, BLANKS)] ? value : NULL;
}

static int read_choice(const char *name, const char *const *choices, const char *help, int fallback)
{
    const char *value = value_of(name), *rest = value;
    if (!value)
        return fallback;
    int choice = take_word(&rest, choices);
    if (choice >= 0 && !*rest)
        return choice;
    log_warn("%s=%s is ignored: set it to %s", name, value, help);
    return fallback;
}

static bool parse_modes(const char *text, struct options *options)
{
    unsigned seen = 0;
    options->mode_count = 0;
    do {
        int mode = take_word(&text, hook_mode_names);
        if (mode < 0 || (*text && *text != ','))
            return false;
        if (!(seen & 1U << mode))
            options->modes[options->mode_count++] = (enum culvert_mem_hooks)mode;
        seen |= 1U << mode;
    } while (*text++);
    return true;
}

struct options options_read(void)
{
    static const char *const cache_words[] = {"no", "yes", "try", NULL};
    static const char *const flags[] = {"no", "yes", "0", "1", "off", "on", "false", "true", NULL};
    struct options options = {
        .cache = read_choice("CULVERT_MEM_CACHE", cache_words, "yes|no|try", CACHE_TRY),
        .modes = {CULVERT_MEM_HOOKS_BISTRO},
        .mode_count = 1,
        .runtime_hooks = read_choice("CULVERT_MEM_RUNTIME_HOOKS", flags, "yes|no", 0) % 2,
    };
    const char *modes = value_of("CULVERT_MEM_HOOKS");
    struct options chosen = options;
    if (!modes || parse_modes(modes, &chosen))
        return chosen;
    log_warn("CULVERT_MEM_HOOKS=%s is ignored: set it to bistro, reloc or none, or to several with "
             "commas between them",
             modes);
    return options;
}
