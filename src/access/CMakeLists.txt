find_package(OpenSSL 3 REQUIRED)

add_library(access STATIC credentials.c crowd.c hex.c key.c network.c state.c stream.c token.c
            token_store.c)
target_link_libraries(access PUBLIC wire OpenSSL::Crypto)

add_library(tls STATIC tls.c)
target_link_libraries(tls PUBLIC access OpenSSL::SSL)
