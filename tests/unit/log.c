#include "base/log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "unit.h"

static const char *logged(const char *text)
{
    capture_begin();
    log_error("%s", text);
    return capture_end();
}

TEST(log_escapes_controls_and_keeps_other_text)
{
    EXPECT(strcmp(logged("a\nb\x1b[2J\x7f"), "culvert: error: a\\x0ab\\x1b[2J\\x7f\n") == 0);
    EXPECT(strcmp(logged("\xc2\x9b \x9b"), "culvert: error: \\xc2\\x9b \\x9b\n") == 0);
    EXPECT(strcmp(logged("Größe £ 日本 %s"), "culvert: error: Größe £ 日本 %s\n") == 0);
}

PROPERTY(log_makes_one_harmless_line_of_any_text)
{
    for (int round = 0; round < 500; round++) {
        unsigned char text[4096] = {0};
        size_t size = random_size(&dice, 12);
        for (size_t i = 0; i < size; i++)
            text[i] = random_below(&dice, 8) ? 1 + random_below(&dice, 255) : 0xc2;
        const unsigned char *line = (const unsigned char *)logged((char *)text);
        size_t length = strlen((const char *)line);
        EXPECT(length && line[length - 1] == '\n');
        for (size_t i = 0; i + 1 < length; i++) {
            EXPECT(line[i] >= ' ' && line[i] != 0x7f);
            EXPECT(line[i] != 0xc2 || line[i + 1] < 0x80 || line[i + 1] >= 0xa0);
        }
    }
}

static const char *log_at_each_level(void)
{
    capture_begin();
    for (enum log_level level = LOG_ERROR; level <= LOG_TRACE; level++)
        log_line(level, "%d", level);
    return capture_end();
}

TEST(log_shows_errors_and_warnings_by_default)
{
    EXPECT(strcmp(log_at_each_level(), "culvert: error: 0\nculvert: warn: 1\n") == 0);
}

TEST(log_follows_its_setting)
{
    setenv("CULVERT_LOG", " Info ", true);
    const char *text = log_at_each_level();
    EXPECT(strstr(text, "info: 2") && !strstr(text, "debug"));
}

TEST(log_reports_a_bad_level_and_goes_on)
{
    setenv("CULVERT_LOG", "loud", true);
    const char *text = log_at_each_level();
    EXPECT(strstr(text, "CULVERT_LOG=loud") && strstr(text, "warn: 1") && !strstr(text, "info: 2"));
}

TEST(log_once_speaks_once)
{
    capture_begin();
    for (int i = 0; i < 3; i++)
        log_once(LOG_WARN, "round %d", i);
    EXPECT(strcmp(capture_end(), "culvert: warn: round 0\n") == 0);
}

TEST(log_keeps_errno_when_it_cannot_write)
{
    close(STDERR_FILENO);
    errno = ENOSPC;
    log_error("lost");
    EXPECT(errno == ENOSPC);
}
