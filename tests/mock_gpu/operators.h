// ATen's operators on the mock device. Most run the CPU's kernel on the same memory.
#pragma once

namespace torch {
class Library;
}

namespace gloam::mock {

void register_operators();

// Those that only CUDA has.
void register_matmuls(torch::Library& library);
void register_flash_attention(torch::Library& library);

}  // namespace gloam::mock
