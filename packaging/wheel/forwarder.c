// Takes the place of a link such as libcuda.so, since a wheel cannot hold links. A copy would not
// do: a program that opens both names would get two drivers. The linker sees the library's symbols
// and soname here, and a program that opens this file has its calls passed on.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

// From gen/forwarder.py.
extern struct forward {
    const char *name;
    void *target;
} forwards[] __attribute__((visibility("hidden")));

__attribute__((constructor)) static void find_targets(void)
{
    void *library = dlopen("$ORIGIN/" FORWARDED_SONAME, RTLD_NOW);
    for (struct forward *forward = forwards; forward->name; forward++) {
        forward->target = library ? dlsym(library, forward->name) : NULL;
        if (!forward->target) {
            fprintf(stderr, "culvert: %s; install culvert again\n", dlerror());
            abort();
        }
    }
}
