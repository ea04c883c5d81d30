// A server's answer, as tables for people.
#pragma once
#include "cli/common/table.h"
#include "protocol/answer.h"

void list_gpus(struct page *page, const struct answer *answer);
void list_tenants(struct page *page, const struct answer *answer);
void list_clients(struct page *page, const struct answer *answer);

// Nothing, if the server has no swap.
void list_swap(struct page *page, const struct answer *answer);
