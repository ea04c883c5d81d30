// Values that each copy of the runtime attaches to a context.
#include <pthread.h>
#include <stdlib.h>

#include "base/handle_map.h"
#include "base/numbers.h"
#include "tables/export_tables.h"
#include "tables/slots.h"

#define RECENT_SLOTS 8

struct entry {
    struct entry *next;
    void *key;
    void *value;
    storage_destructor destructor;
};

static pthread_mutex_t lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
static struct handle_map lists; // context -> an entry that only heads its list

// Every runtime call looks its value up, so each thread keeps its last answers. A process has a few
// copies of the runtime, each with its own key.
struct recent {
    uint64_t version;
    CUcontext context;
    void *key;
    void *value;
};

static _Atomic uint64_t version = 1; // raised under the lock by every change
static _Thread_local struct recent recents[RECENT_SLOTS];

static CUresult default_to_current(CUcontext *context)
{
    CUresult result = *context ? CUDA_SUCCESS : cuCtxGetCurrent(context);
    return result || *context ? result : CUDA_ERROR_INVALID_CONTEXT;
}

// The link that points to the key's entry, or to nothing; NULL if the context has no list.
static struct entry **link_to(CUcontext context, const void *key)
{
    struct entry *head = handle_map_get(&lists, (uintptr_t)context);
    struct entry **link = head ? &head->next : NULL;
    while (link && *link && (*link)->key != key)
        link = &(*link)->next;
    return link;
}

CUresult context_storage_put(CUcontext context, void *key, void *value,
                             storage_destructor destructor)
{
    CUresult result = default_to_current(&context);
    if (result)
        return result;
    pthread_mutex_lock(&lock);
    version++;
    if (!link_to(context, key)) {
        struct entry *head = calloc(1, sizeof *head);
        if (head && !handle_map_put(&lists, (uintptr_t)context, head))
            free(head);
    }
    struct entry **link = link_to(context, key);
    if (link && !*link)
        *link = calloc(1, sizeof **link);
    if (link && *link)
        **link = (struct entry){(*link)->next, key, value, destructor};
    else
        result = CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult context_storage_delete(CUcontext context, void *key)
{
    CUresult result = default_to_current(&context);
    if (result)
        return result;
    pthread_mutex_lock(&lock);
    struct entry **link = link_to(context, key);
    struct entry *entry = link ? *link : NULL;
    version++;
    if (entry)
        *link = entry->next;
    pthread_mutex_unlock(&lock);
    free(entry);
    return CUDA_SUCCESS;
}

CUresult context_storage_get(void **value, CUcontext context, void *key)
{
    CUresult result = default_to_current(&context);
    if (result)
        return result;
    struct recent *recent = &recents[hash_word(0, (uintptr_t)key) % RECENT_SLOTS];
    if (recent->version != version || recent->context != context || recent->key != key) {
        pthread_mutex_lock(&lock);
        struct entry **link = link_to(context, key);
        if (link && *link)
            *recent = (struct recent){version, context, key, (*link)->value};
        else
            result = CUDA_ERROR_INVALID_HANDLE;
        pthread_mutex_unlock(&lock);
    }
    if (!result)
        *value = recent->value;
    return result;
}

void context_storage_release(CUcontext context)
{
    pthread_mutex_lock(&lock);
    version++;
    struct entry *entry = handle_map_take(&lists, (uintptr_t)context);
    pthread_mutex_unlock(&lock);
    while (entry) {
        struct entry *next = entry->next;
        if (entry->destructor)
            entry->destructor(context, entry->key, entry->value);
        free(entry);
        entry = next;
    }
}
