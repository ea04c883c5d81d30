// The tables of a program or library that the loader has mapped.
#pragma once
#include <link.h>
#include <stdbool.h>

#include "base/numbers.h"

struct elf_object {
    const char *name;
    const char *soname; // empty if it has none
    uint64_t bias;      // what is added to its own addresses
    const Elf64_Phdr *segments;
    size_t segment_count;
    Elf64_Sym *symbols;
    size_t symbol_count;
    const char *strings;
    size_t string_bytes;
    struct {
        const Elf64_Rela *entries;
        size_t count;
    } relocations[2]; // of data, and of the PLT
};

// Visits each object until `visit` returns false, and returns whether it got through. The loader
// is locked meanwhile, so `visit` must not call it.
bool elf_objects_walk(bool (*visit)(const struct elf_object *object, void *argument),
                      void *argument);

bool elf_object_holds(const struct elf_object *object, const void *address);

// Replaces one of the object's words, even a read-only one. False, with errno, if it cannot.
bool elf_object_store(const struct elf_object *object, uint64_t *word, uint64_t value);
