#include "cli/common/table.h"

#include <stdarg.h>
#include <stdio.h>
#include <wchar.h>

#include "base/numbers.h"

#define GAP 2
#define ESCAPE_WIDTH 4
#define ERASE_TO_END "\033[K"

// Returns the columns that the text takes, as far as it fits in `room`. Characters of no width are
// escaped too, since some of them reorder the line.
static size_t show(const char *text, size_t room, bool print)
{
    size_t used = 0;
    for (size_t length; *text; text += length) {
        wchar_t character;
        length = mbrtowc(&character, text, strlen(text), &(mbstate_t){0});
        int width = (ssize_t)length > 0 ? wcwidth(character) : -1;
        size_t needed = width > 0 ? (size_t)width : ESCAPE_WIDTH;
        if (needed > room - used)
            break;
        used += needed;
        if (width <= 0)
            length = 1;
        if (print && width > 0)
            fwrite(text, 1, length, stdout);
        else if (print)
            printf("\\x%02x", (unsigned char)*text);
    }
    return used;
}

static void print_row(struct page *page, const char *const *cells, const size_t *widths)
{
    if (page->is_screen && !page->lines_left)
        return;
    size_t room = page->is_screen ? page->columns : SIZE_MAX;
    size_t padding = 0;
    if (page->is_screen)
        fputs("\r" ERASE_TO_END, stdout);
    for (size_t i = 0; cells[i] && padding < room; i++) {
        if (*cells[i]) {
            room -= (size_t)printf("%*s", (int)padding, "");
            padding = 0;
        }
        size_t used = show(cells[i], room, true);
        room -= used;
        padding += max_u64(widths[i], used) - used + GAP;
    }
    if (!page->is_screen || --page->lines_left) // a newline on the last line would scroll
        putchar('\n');
}

void page_line(struct page *page, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    print_row(page, (const char *[]){text, NULL}, (size_t[]){0});
}

void page_table(struct page *page, const struct table *table)
{
    char texts[COLUMN_LIMIT][CELL_BYTES];
    const char *cells[COLUMN_LIMIT + 1] = {0};
    size_t widths[COLUMN_LIMIT] = {0};
    for (size_t i = 0; table->headings[i]; i++) {
        cells[i] = texts[i];
        widths[i] = strlen(table->headings[i]);
    }
    size_t shown = table->row_count;
    if (page->is_screen && shown >= page->lines_left)
        shown = max_u64(page->lines_left, 2) - 2;
    for (size_t row = 0; row < shown; row++) {
        table->fill(table->rows, row, texts);
        for (size_t i = 0; cells[i]; i++)
            widths[i] = max_u64(widths[i], show(cells[i], SIZE_MAX, false));
    }
    print_row(page, table->headings, widths);
    for (size_t row = 0; row < shown; row++) {
        table->fill(table->rows, row, texts);
        print_row(page, cells, widths);
    }
    if (shown < table->row_count)
        page_line(page, "... and %zu more", table->row_count - shown);
}
