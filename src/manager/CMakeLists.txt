add_library(roster STATIC roster.c)
add_library(manager STATIC admission.c clients.c policy.c run_folder.c tenants.c
            gateways.c install.c listener.c lobby.c manager.c spawn.c users.c warm.c
            workers.c)
target_sources(manager PRIVATE turns.c turns_bell.c turns_policy.c)
target_link_libraries(manager PUBLIC access confine-support roster wire)
target_sources(manager PRIVATE gpu_choice.c gpu_sampler.c gpus.c placement.c quotas.c)
target_sources(manager PRIVATE suspension.c)
target_link_libraries(manager PUBLIC nvml-reader)

# Linked statically where it can be, so that a server needs no more shared libraries.
find_library(EVENT_CORE_LIBRARY NAMES libevent_core.a event_core REQUIRED)
find_library(EVENT_EXTRA_LIBRARY NAMES libevent_extra.a event_extra REQUIRED)
target_sources(manager PRIVATE control.c control_label.c control_view.c metrics.c metrics_text.c)
target_link_libraries(manager PRIVATE ${EVENT_EXTRA_LIBRARY} ${EVENT_CORE_LIBRARY})
