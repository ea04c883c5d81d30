// A server's answer, as tables for people.
#pragma once
#include "cli/table.h"
#include "wire/answer.h"

void list_gpus(struct page *page, const struct answer *answer);
void list_tenants(struct page *page, const struct answer *answer);
void list_clients(struct page *page, const struct answer *answer);
