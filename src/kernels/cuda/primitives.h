// All that kernels use of the device. Without nvcc this declares only the types. Whoever then supplies the same
// functions, and `start`, ahead of a kernel's source can run that source on the CPU.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "kernels/cuda/problem.h"

#ifdef __CUDACC__
#define GLOAM_DEVICE __device__ __forceinline__
#define GLOAM_UNROLL _Pragma("unroll")
#define GLOAM_NO_UNROLL _Pragma("unroll 1")
#else
#define GLOAM_DEVICE inline
#define GLOAM_UNROLL
#define GLOAM_NO_UNROLL
#endif

namespace gloam::kernels::cuda {

inline constexpr int kWarp = 32;

// Two bfloat16 values, the first in the low half.
using Pair = uint32_t;

// The extent of what `copy_tile` copies.
inline constexpr int kCopiedRows = 32;
inline constexpr int kCopiedColumns = 64;

// Counts arrivals in shared memory. When all that it expects have come, its phase ends and the next begins.
struct alignas(8) Arrivals {
  uint64_t state;
};

}  // namespace gloam::kernels::cuda

#ifdef __CUDACC__
#include <cuda.h>

namespace gloam::kernels::cuda {

GLOAM_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same shared memory, whose address then stays in a register. On Hopper it comes from a slow special register,
// which the compiler would otherwise read again inside loops. A kernel that is short of registers loses by this.
template <typename Shared>
GLOAM_DEVICE Shared& with_held_address(Shared& shared) {
  uint32_t address = shared_address(&shared);
  asm("" : "+r"(address));
  return *static_cast<Shared*>(__cvta_shared_to_generic(address));
}

// Grids and blocks have one dimension.

// The mask changes nothing, but tells the compiler that divisions of the index need no care for its sign.
GLOAM_DEVICE int thread_index() { return static_cast<int>(threadIdx.x & 1023U); }
GLOAM_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }

// Barriers. Those with a number, 1 to 15, open once `threads` threads have arrived or are waiting.

GLOAM_DEVICE void sync_block() { __syncthreads(); }
GLOAM_DEVICE void sync_warp() { __syncwarp(); }
GLOAM_DEVICE void sync_barrier(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
GLOAM_DEVICE void arrive_at_barrier(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Exchanges within a warp, in which all of its lanes take part. Values have 32 bits.

template <typename Value>
GLOAM_DEVICE Value shuffle(Value value, int from_lane) {
  return __shfl_sync(~0U, value, from_lane);
}
template <typename Value>
GLOAM_DEVICE Value shuffle_xor(Value value, int lane_mask) {
  return __shfl_xor_sync(~0U, value, lane_mask);
}
GLOAM_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }

// Returns the value from before. Sums of integers do not depend on their order.
GLOAM_DEVICE int atomic_add(int* target, int value) { return atomicAdd(target, value); }

// Asynchronous copies of 16 aligned bytes, from global to shared memory. Unless `present`, zeros are written and
// nothing is read. The bytes may arrive at any time until the thread that asked for them has waited.

GLOAM_DEVICE void copy_async(void* to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}
GLOAM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most the latest `kPending` committed groups are under way.
template <int kPending>
GLOAM_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// For a thread that ends after its last copy.
GLOAM_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

GLOAM_DEVICE void expect_arrivals(Arrivals& arrivals, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&arrivals)), "r"(count) : "memory");
}
GLOAM_DEVICE void arrive(Arrivals& arrivals) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(&arrivals))
               : "memory");
}
// Counts as one arrival once all of this thread's earlier copies are done. It does not wait for them.
GLOAM_DEVICE void arrive_after_copies(Arrivals& arrivals) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&arrivals)) : "memory");
}
// Phases count from 0. Only the parity is compared, so `phase` must be the current phase or the one before.
GLOAM_DEVICE void wait_for_phase(Arrivals& arrivals, int phase) {
#if __CUDA_ARCH__ >= 900
#define GLOAM_PHASE_TEST "mbarrier.try_wait.parity.shared.b64"
#else
#define GLOAM_PHASE_TEST "mbarrier.test_wait.parity.shared.b64"
#endif
  asm volatile("{ .reg .pred over; again: " GLOAM_PHASE_TEST
               " over, [%0], %1; @!over bra again; }" ::"r"(shared_address(&arrivals)),
               "r"(phase & 1)
               : "memory");
#undef GLOAM_PHASE_TEST
}

// Hopper's copy engine. It is given a map, which must be among the kernel's arguments.

// Rows start at multiples of 16 bytes.
inline TileMap map_tiles(const RowsOf<const BFloat16>& matrix, int64_t rows, int64_t columns) {
  static const auto kEncode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t extent[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride = matrix.stride * sizeof(BFloat16);
  constexpr cuuint32_t kTile[] = {kCopiedColumns, kCopiedRows};
  constexpr cuuint32_t kSteps[] = {1, 1};
  CUtensorMap map;
  if (kEncode == nullptr ||
      kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<BFloat16*>(matrix.data), extent, &stride, kTile,
              kSteps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("the driver does not map a matrix for the copy engine");
  }
  return std::bit_cast<TileMap>(map);
}

// One thread starts to copy a tile to a multiple of 1,024 bytes, with each row's pieces of 16 bytes permuted as in
// tiles.h. What lies outside the matrix is zero. The current phase of `arrivals` lasts until all has landed.
GLOAM_DEVICE void copy_tile(void* to, const TileMap& map, int row, int column, Arrivals& arrivals) {
  asm volatile(
      "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%4], %5;"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&arrivals)),
      "n"(kCopiedRows * kCopiedColumns * sizeof(BFloat16))
      : "memory");
}

// Aligned words of global memory that are read once. They pass L1 by, and bring their neighbours into L2.
GLOAM_DEVICE void load_once(uint32_t (&to)[4], const void* from) {
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "l"(from));
}
GLOAM_DEVICE void load_once(uint32_t (&to)[2], const void* from) {
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
}

// Tensor cores. The layouts of fragments are those of the PTX manual.

// ldmatrix.x4: four 8 x 8 matrices of 16-bit values. Lane l names row l % 8 of matrix l / 8.
GLOAM_DEVICE void load_matrices(Pair (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}
GLOAM_DEVICE void load_matrices_transposed(Pair (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}
// movmatrix: transposes the 8 x 8 matrix of which lane l holds row l / 4, columns 2 * (l % 4) and the next.
GLOAM_DEVICE Pair transpose_matrix(Pair part) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(part));
  return part;
}
// mma.m16n8k16 in bfloat16: sums += left x right
GLOAM_DEVICE void multiply_add(float (&sums)[4], const Pair (&left)[4], Pair right_low, Pair right_high) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// Arithmetic that the device has an instruction for.

// Rounds to nearest, ties to even.
GLOAM_DEVICE Pair pack(float first, float second) {
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
// Four FP8 (e4m3) codes, the first in the lowest byte. It needs sm_89 or later.
GLOAM_DEVICE void widen_float8(float (&to)[4], uint32_t codes) {
  asm("{ .reg .b16 low, high, a, b, c, d; .reg .b32 first, second; mov.b32 {low, high}, %4;"
      "cvt.rn.f16x2.e4m3x2 first, low; cvt.rn.f16x2.e4m3x2 second, high; mov.b32 {a, b}, first; mov.b32 {c, d}, second;"
      "cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; cvt.f32.f16 %2, c; cvt.f32.f16 %3, d; }"
      : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
      : "r"(codes));
}
GLOAM_DEVICE float from_bits(uint32_t bits) { return __uint_as_float(bits); }
GLOAM_DEVICE uint32_t to_bits(float value) { return __float_as_uint(value); }
GLOAM_DEVICE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}
// To within the last bit, and 0 for magnitudes above 2^126.
GLOAM_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
GLOAM_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }

}  // namespace gloam::kernels::cuda
#endif
