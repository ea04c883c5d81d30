// Aligned columns on standard output. Any bytes may go in: what the locale cannot show is escaped.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#define CELL_BYTES 192
#define COLUMN_LIMIT 16

// Where lines go. A terminal's screen cuts them off at its edges.
struct page {
    bool is_screen;
    size_t columns;
    size_t lines_left;
};

struct table {
    const char *const *headings; // ends in NULL
    size_t row_count;
    void (*fill)(const void *rows, size_t row, char cells[COLUMN_LIMIT][CELL_BYTES]);
    const void *rows;
};

__attribute__((format(printf, 2, 3))) void page_line(struct page *page, const char *format, ...);

// If a screen is too short, its last line counts the rows that are left out.
void page_table(struct page *page, const struct table *table);
