add_library(roster STATIC roster.c)
add_library(manager STATIC
  admission.c clients.c control.c control_label.c control_view.c gateways.c gpu_choice.c
  gpu_sampler.c gpus.c install.c listener.c lobby.c manager.c metrics.c metrics_text.c placement.c
  policy.c quotas.c run_folder.c spawn.c suspension.c tenants.c turns.c turns_bell.c turns_policy.c
  users.c warm.c workers.c)
target_link_libraries(manager PUBLIC access confine-support roster wire)
target_link_libraries(manager PUBLIC nvml-reader)

# Linked statically where it can be, so that a server needs no more shared libraries.
find_library(EVENT_CORE_LIBRARY NAMES libevent_core.a event_core REQUIRED)
find_library(EVENT_EXTRA_LIBRARY NAMES libevent_extra.a event_extra REQUIRED)
target_link_libraries(manager PRIVATE ${EVENT_EXTRA_LIBRARY} ${EVENT_CORE_LIBRARY})
