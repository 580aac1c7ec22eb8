// Asynchronous matrix products by a warpgroup. They finish in the order that they start.
// Nothing may touch a product's registers between its start and the wait for it.
#pragma once

#include "arch/cuda/sm90/shared_tile.cuh"
#include "arch/cuda/sm90/wgmma_instruction.cuh"

namespace regard::sm90 {

REGARD_SM90 void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
REGARD_SM90 void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <class... Fragments>
REGARD_SM90 void pin_all(Fragments&... fragments) {
  (fragments.pin(), ...);
}

// Waits until at most `Running` products are unfinished. Pass the fragments of those that have finished.
template <int Running, class... Fragments>
REGARD_SM90 void wait_for_products(Fragments&... finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
  pin_all(finished...);
}

struct NothingMore {
  REGARD_SM90 void operator()() const {}
};

// Starts d = a b, with both operands in shared memory. `more` may add slices before the product is committed.
template <class Element, int Deep, int Columns, class A, class B, class More = NothingMore>
REGARD_SM90 void start_product(Fragment<Columns>& d, A a, B b, More more = {}) {
  fence_products();
  unrolled<Deep / 16>([&](int step) {
    Wgmma<Columns>::template from_shared<Element, A::transposed, B::transposed>(d, a.descriptor(step),
                                                                                b.descriptor(step), step > 0);
  });
  more();
  commit_products();
}

// Starts d = a transpose(b): the dot product of each of a's rows with each of b's.
template <class Element, int Columns, int Dim, class More = NothingMore>
REGARD_SM90 void start_dot_products(Fragment<Columns>& d, const SharedTile<group_rows, Dim>& a,
                                    const SharedTile<Columns, Dim>& b, More more = {}) {
  start_product<Element, Dim>(d, a.template operand<Depth::columns>(), b.template operand<Depth::columns>(),
                              more);
}

// Starts one slice of d += a b, with `a` in registers; the caller fences before and commits after. A warp can
// queue only about four wgmma instructions, so it would stall through most of a product that it issued at
// once. Issued by slices, it can prepare the next part of `a` between them.
template <class Element, int Deep, int Columns, class B>
REGARD_SM90 void start_slice(Fragment<Columns>& d, PackedFragment<Element, Deep>& a, B b, int slice) {
  Wgmma<Columns>::template from_registers<Element, B::transposed>(d, a.pair + 4 * slice, b.descriptor(slice),
                                                                  1);
}

}  // namespace regard::sm90
