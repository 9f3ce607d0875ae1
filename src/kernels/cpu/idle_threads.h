// Whether threads spin or sleep between parallel loops. Neither suits every machine. On cores of their own they should
// spin: a virtual core that sleeps goes back to its host, and may take milliseconds to return. On cores that they share
// they should sleep, or every loop waits out a time slice. Either mistake can slow a small model many times over.
#pragma once

namespace gloam::kernels {

// From now on idle threads spin, except while this process has to wait for cores. It does nothing where the
// environment chooses for OpenMP, through OMP_WAIT_POLICY or GOMP_SPINCOUNT.
void adapt_idle_threads();

}  // namespace gloam::kernels
