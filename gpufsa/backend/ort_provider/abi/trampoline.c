/* The two functions that ONNX Runtime looks for in a plugin. The provider itself is in Python. */

#include <stddef.h>

typedef void *CreateFactories(const char *name, const void *api_base, const void *logger,
                              void **factories, size_t room, size_t *count);

/* Python sets this before it registers the library. */
CreateFactories *gpufsa_create_factories;

void *CreateEpFactories(const char *name, const void *api_base, const void *logger,
                        void **factories, size_t room, size_t *count) {
    *count = 0;
    return gpufsa_create_factories ? gpufsa_create_factories(name, api_base, logger, factories, room, count) : NULL;
}

/* This may run after the interpreter has gone, so it must not call Python. The factory is never freed. */
void *ReleaseEpFactory(void *factory) {
    (void)factory;
    return NULL;
}
