#include "base/settings.h"

#include <stdlib.h>
#include <string.h>

#include "unit.h"

// The flag's value, or -1 if the fallback decides.
static int flag_of(const char *text)
{
    setenv("CULVERT_SYNC", text, true);
    bool value = setting_flag(SETTING_SYNC, false);
    return value == setting_flag(SETTING_SYNC, true) ? value : -1;
}

TEST(flags_are_read_as_people_type_them)
{
    capture_begin();
    EXPECT(flag_of("1") == 1 && flag_of("YES") == 1 && flag_of(" on\r\n") == 1);
    EXPECT(flag_of("0") == 0 && flag_of("False") == 0 && flag_of("\tno") == 0);
    EXPECT(flag_of("") == -1 && flag_of("  ") == -1);
    EXPECT(!*capture_end());
}

TEST(a_bad_flag_is_named_with_its_remedy)
{
    capture_begin();
    EXPECT(flag_of("11") == -1);
    const char *text = capture_end();
    EXPECT(strstr(text, "CULVERT_SYNC=11") && strstr(text, settings[SETTING_SYNC].values));
}

TEST(text_is_trimmed_and_never_cut_short)
{
    char text[8];
    EXPECT(!setting_text(SETTING_SERVER, text, sizeof text));
    setenv("CULVERT_SERVER", "  a b:cde \n", true);
    EXPECT(setting_text(SETTING_SERVER, text, sizeof text) && strcmp(text, "a b:cde") == 0);
    setenv("CULVERT_SERVER", "12345678", true);
    capture_begin();
    EXPECT(!setting_text(SETTING_SERVER, text, sizeof text));
    EXPECT(strstr(capture_end(), "CULVERT_SERVER"));
}

TEST(every_setting_is_described)
{
    for (int i = 0; i < SETTING_COUNT; i++) {
        EXPECT(settings[i].name && settings[i].values && settings[i].help);
        EXPECT(strncmp(settings[i].name, "CULVERT_", strlen("CULVERT_")) == 0);
    }
}
