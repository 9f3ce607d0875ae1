// These entry points of torch's OpenMP runtime are called directly. `#pragma omp` would tie the program to its
// compiler's runtime, and under clang that is a second pool, whose idle threads spin against ATen's.
#pragma once

extern "C" {
void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);  // NOLINT(*-naming)
int omp_get_max_threads();
int omp_get_thread_num();
int omp_get_num_procs();
}
