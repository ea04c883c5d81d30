// A server's answer, as tables for people.
#pragma once
#include "cli/common/table.h"
#include "protocol/answer.h"

void list_gpus(struct page *page, const struct answer *answer);
void list_tenants(struct page *page, const struct answer *answer);
void list_clients(struct page *page, const struct answer *answer);
