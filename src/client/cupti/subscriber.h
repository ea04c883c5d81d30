// CUPTI's callbacks. Those of kernel launches are delivered. Any other of the driver or of its
// resources may be enabled too, since profilers give up at the first refusal.
#pragma once
#include "client/profile/profile.h"

CUptiResult client_cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback,
                                  void *data);
CUptiResult client_cuptiUnsubscribe(CUpti_SubscriberHandle handle);

// With an id of zero, it is for the whole domain.
CUptiResult subscriber_enable(bool is_on, CUpti_SubscriberHandle handle,
                              CUpti_CallbackDomain domain, CUpti_CallbackId id);
bool subscriber_wants_calls(void);
void subscriber_tell(struct observed_call *call, CUpti_ApiCallbackSite site);
