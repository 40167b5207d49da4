#pragma once

// Compiles a function once for each vector width; the loader picks the widest that the CPU has.
#if defined(__x86_64__) && defined(__linux__) && defined(__GNUC__)
#define REFLEET_CLONED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define REFLEET_CLONED
#endif
