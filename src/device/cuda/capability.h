#pragma once

namespace gloam {

// Which of the compiled versions of the kernels the current device runs, as Card::capability, or 0 for none.
int compiled_capability();

}  // namespace gloam
