add_library(wire STATIC answer.c
            arguments.c beacon.c copy_pool.c greeting.c heartbeat.c channel.c message.c own_account.c request.c ring.c shared_file.c socket.c
            address.c image_size.c launch.c)
target_link_libraries(wire PUBLIC base ${CMAKE_DL_LIBS})
