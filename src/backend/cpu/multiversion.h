// REFLEET_MULTIVERSION compiles a function once for each x86 vector width (GCC's function
// multiversioning). The loader picks the best version that the CPU can run.
#pragma once

#if defined(__x86_64__) && defined(__linux__) && defined(__GNUC__)
#define REFLEET_MULTIVERSION \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define REFLEET_MULTIVERSION
#endif
