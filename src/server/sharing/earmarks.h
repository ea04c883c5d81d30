// Tells each worker how much of a GPU's free memory is meant for other clients.
#pragma once

void earmarks_update(void);
