#include "ops/precision/float8.h"

#include "kernels/cpu/precision/float8.h"
#include "kernels/cpu/precision/nibbles.h"
#include "ops/views.h"

namespace gloam::ops {

Tensor converted(const Stored& tensor, at::ScalarType type) {
  if (tensor.is_plain()) return tensor.values.to(type);
  const Tensor values = at::empty(tensor.shape(), type == at::kBFloat16 ? type : at::kFloat);
  std::list<kernels::Nibbles> described;
  (tensor.has_nibbles() ? kernels::decode_nibbles : kernels::dequantize)(matrix_view(tensor, described),
                                                                         matrix_view(values));
  return values.to(type);
}

void find_block_peaks(const Stored& part) { kernels::find_block_peaks(matrix_view(part), float_data(part.scales)); }

Stored encoded(const Stored& part) {
  Stored codes = part;
  codes.values = at::empty(part.values.sizes(), at::kFloat8_e4m3fn);
  kernels::quantize(matrix_view(part), matrix_view(codes));
  return codes;
}

}  // namespace gloam::ops
