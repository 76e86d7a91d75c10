/* What this build is: its interface, and what `bayesnn --version` says of it on this CPU. */
#include "kernel.h"

/* Raise it, here and in __init__.py, whenever a function or its arguments change. */
int bayesnn_interface(void) { return 4; }

int bayesnn_is_amd_with_avx512(void) {
#if defined(__x86_64__) && defined(__GLIBC__)
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
    return 0;
#endif
}

const char *bayesnn_description(void) {
#ifdef _OPENMP
#define THREADING ", threaded"
#else
#define THREADING ", one thread"
#endif
#if defined(__x86_64__) && defined(__GLIBC__)
    if (__builtin_cpu_supports("avx512f")) return "AVX-512" THREADING;
    if (__builtin_cpu_supports("avx2")) return "AVX2" THREADING;
#endif
    return "baseline instructions" THREADING;
}
