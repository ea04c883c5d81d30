#include "base/text_file.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/numbers.h"

#define UTF8_MARK "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0" // comes with text that was copied from a web page

// Leaves room for a terminator.
static char *read_all(int file, size_t limit, size_t *size)
{
    char *bytes = NULL;
    *size = 0;
    for (size_t capacity = 0; *size <= limit;) {
        if (*size + 1 >= capacity) {
            capacity = max_u64(PAGE_BYTES, 2 * capacity);
            char *more = realloc(bytes, capacity);
            if (!more)
                break;
            bytes = more;
        }
        ssize_t got = read(file, bytes + *size, capacity - 1 - *size);
        if (got == 0)
            return bytes;
        if (got < 0 && errno != EINTR)
            break;
        *size += got < 0 ? 0 : (size_t)got;
    }
    int error = *size > limit ? EFBIG : errno;
    free(bytes);
    errno = error;
    return NULL;
}

static char *put_utf8(char *out, uint32_t point)
{
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    unsigned more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *out++ = (char)(leads[more] | point >> 6 * more);
    while (more--)
        *out++ = (char)(0x80 | (point >> 6 * more & 0x3f));
    return out;
}

// PowerShell's ">" writes UTF-16. Frees `bytes`.
static char *from_utf16(char *bytes, size_t *size)
{
    const uint8_t *in = (const uint8_t *)bytes;
    unsigned high = in[0] == 0xff;
    char *text = calloc(2, *size);
    char *out = text;
    uint32_t upper = 0;
    for (size_t at = 2; text && at + 1 < *size; at += 2) {
        uint32_t unit = (uint32_t)in[at + high] << 8 | in[at + !high];
        bool is_upper = (unit & 0xfc00) == 0xd800;
        if (!is_upper)
            out = put_utf8(out, upper ? 0x10000 + ((upper & 0x3ff) << 10 | (unit & 0x3ff)) : unit);
        upper = is_upper ? unit : 0;
    }
    *size = (size_t)(out - text);
    free(bytes);
    return text;
}

static void normalise(char *text)
{
    char *out = text;
    for (const char *in = text; *in; in++) {
        if (strncmp(in, UTF8_MARK, strlen(UTF8_MARK)) == 0) {
            in += strlen(UTF8_MARK) - 1;
        } else if (strncmp(in, NO_BREAK_SPACE, strlen(NO_BREAK_SPACE)) == 0) {
            in++;
            *out++ = ' ';
        } else if (in[0] != '\r' || in[1] != '\n') {
            *out++ = *in == '\r' ? '\n' : *in;
        }
    }
    *out = '\0';
}

char *text_file_read(const char *path, size_t limit)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return NULL;
    size_t size;
    char *text = read_all(file, limit, &size);
    int error = errno;
    close(file);
    errno = error;
    if (text && size >= 2 && (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0))
        text = from_utf16(text, &size);
    if (!text)
        return NULL;
    if (memchr(text, '\0', size)) {
        free(text);
        errno = EILSEQ;
        return NULL;
    }
    text[size] = '\0';
    normalise(text);
    return text;
}

const char *text_file_error(int error)
{
    return error == EILSEQ ? "it is not a text file" : strerror(error);
}

char *text_trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        text[--length] = '\0';
    return text;
}
