#include "mem/elf_object.h"

#include <sys/mman.h>

#include "base/spans.h"

struct walk {
    bool (*visit)(const struct elf_object *object, void *argument);
    void *argument;
};

static const Elf64_Phdr *segment_at(const struct elf_object *object, Elf64_Word type,
                                    uint64_t address)
{
    for (size_t i = 0; i < object->segment_count; i++) {
        const Elf64_Phdr *segment = &object->segments[i];
        if (segment->p_type == type &&
            span_holds((struct span){object->bias + segment->p_vaddr, segment->p_memsz}, address))
            return segment;
    }
    return NULL;
}

bool elf_object_holds(const struct elf_object *object, const void *address)
{
    return segment_at(object, PT_LOAD, (uintptr_t)address);
}

// The table's last chain ends at the last symbol.
static size_t count_by_gnu_hash(const uint32_t *table)
{
    uint32_t bucket_count = table[0], first_hashed = table[1], filter_words = table[2];
    const uint32_t *buckets = table + 4 + 2 * (size_t)filter_words;
    const uint32_t *chains = buckets + bucket_count;
    size_t last = 0;
    for (uint32_t i = 0; i < bucket_count; i++)
        last = max_u64(last, buckets[i]);
    if (!last)
        return first_hashed;
    while (!(chains[last - first_hashed] & 1))
        last++;
    return last + 1;
}

static void read_dynamic(struct elf_object *object, const Elf64_Dyn *entry)
{
    const Elf64_Dyn *soname = NULL;
    for (; entry->d_tag != DT_NULL; entry++) {
        uint64_t value = entry->d_un.d_val;
        // The loader adds the bias to these addresses, unless the section is read-only.
        void *table = (void *)(segment_at(object, PT_LOAD, value) ? value : value + object->bias);
        switch (entry->d_tag) {
        case DT_SONAME:
            soname = entry;
            break;
        case DT_SYMTAB:
            object->symbols = table;
            break;
        case DT_HASH:
            object->symbol_count = ((const uint32_t *)table)[1];
            break;
        case DT_GNU_HASH:
            object->symbol_count = max_u64(object->symbol_count, count_by_gnu_hash(table));
            break;
        case DT_STRTAB:
            object->strings = table;
            break;
        case DT_STRSZ:
            object->string_bytes = value;
            break;
        case DT_RELA:
        case DT_JMPREL:
            object->relocations[entry->d_tag == DT_JMPREL].entries = table;
            break;
        case DT_RELASZ:
        case DT_PLTRELSZ:
            object->relocations[entry->d_tag == DT_PLTRELSZ].count = value / sizeof(Elf64_Rela);
            break;
        default:
            break;
        }
    }
    if (soname && object->strings)
        object->soname = object->strings + soname->d_un.d_val;
}

static int visit_loaded(struct dl_phdr_info *loaded, size_t size, void *argument)
{
    const struct walk *walk = argument;
    struct elf_object object = {.name = *loaded->dlpi_name ? loaded->dlpi_name : "the program",
                                .soname = "",
                                .bias = loaded->dlpi_addr,
                                .segments = loaded->dlpi_phdr,
                                .segment_count = loaded->dlpi_phnum};
    for (size_t i = 0; i < object.segment_count; i++)
        if (object.segments[i].p_type == PT_DYNAMIC)
            read_dynamic(&object, (const Elf64_Dyn *)(object.bias + object.segments[i].p_vaddr));
    return !walk->visit(&object, walk->argument);
}

bool elf_objects_walk(bool (*visit)(const struct elf_object *object, void *argument),
                      void *argument)
{
    return dl_iterate_phdr(visit_loaded, &(struct walk){visit, argument}) == 0;
}

// Older linkers put the symbols in the segment of the code. Such a page need not stay executable,
// which matters where nothing may be both that and writable.
static bool holds_only_symbols(const struct elf_object *object, uint64_t page)
{
    const char *symbols_end = (const char *)(object->symbols + object->symbol_count);
    const char *end =
        object->strings == symbols_end ? object->strings + object->string_bytes : symbols_end;
    return page + PAGE_BYTES > (uintptr_t)object->symbols && page + PAGE_BYTES <= (uintptr_t)end;
}

static int protection_of(const struct elf_object *object, uint64_t address)
{
    uint64_t page = round_down(address, PAGE_BYTES);
    const Elf64_Phdr *segment = segment_at(object, PT_LOAD, address);
    Elf64_Word flags = segment ? segment->p_flags : 0;
    // The loader protects only the pages whose ends lie in this segment.
    bool is_sealed = segment_at(object, PT_GNU_RELRO, page + PAGE_BYTES - 1);
    return PROT_READ | (flags & PF_W && !is_sealed ? PROT_WRITE : 0) |
           (flags & PF_X && !holds_only_symbols(object, page) ? PROT_EXEC : 0);
}

// ThreadSanitizer takes the whole segment of the code to be read-only.
__attribute__((no_sanitize("thread"))) static void store_word(volatile uint64_t *word,
                                                              uint64_t value)
{
    *word = value;
}

bool elf_object_store(const struct elf_object *object, uint64_t *word, uint64_t value)
{
    int protection = protection_of(object, (uintptr_t)word);
    void *page = (void *)round_down((uintptr_t)word, PAGE_BYTES);
    bool is_read_only = !(protection & PROT_WRITE);
    if (is_read_only && mprotect(page, PAGE_BYTES, protection | PROT_WRITE) != 0)
        return false;
    store_word(word, value);
    if (is_read_only)
        mprotect(page, PAGE_BYTES, protection);
    return true;
}
