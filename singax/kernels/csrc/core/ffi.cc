// The boundary with XLA. No other file includes its headers, which are slow to compile.
#include "xla/ffi/api/ffi.h"

#include <sys/mman.h>

#include <stdexcept>

#include "call.h"

namespace ffi = xla::ffi;

namespace singax {

struct Team::Pool {
  ffi::ThreadPool threads;
};

struct Call::Attributes {
  ffi::Dictionary values;

  template <typename T>
  T get(const char* name) const {
    auto found = values.get<T>(name);
    if (!found.has_value()) throw std::invalid_argument(found.error().message());
    return *found;
  }
};

void schedule(Team::Pool* pool, void (*work)(void*), void* data) {
  pool->threads.Schedule([=] { work(data); });
}

Int Call::integer(const char* name) const { return attributes.get<Int>(name); }
double Call::real(const char* name) const { return attributes.get<double>(name); }
const Int* Call::integers(const char* name) const {
  return attributes.get<ffi::Span<const Int>>(name).begin();
}

namespace {

Array view(const ffi::AnyBuffer& buffer) {
  const Int size = buffer.element_count();
  return {size ? static_cast<float*>(buffer.untyped_data()) : nullptr, buffer.dimensions().begin(),
          Int(buffer.dimensions().size()), size};
}

// XLA maps fresh memory for each run of a large program, and the first write to each 4 KB page is a
// fault. With huge pages there is one fault for 2 MB. NumPy gives the same advice for its arrays.
void advise_huge_pages([[maybe_unused]] const ffi::AnyBuffer& buffer) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kPage = 2 << 20;
  if (buffer.size_bytes() < kPage / 4) return;  // Not worth a system call.
  const auto address = reinterpret_cast<std::uintptr_t>(buffer.untyped_data());
  const auto first = address / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), round_up(address + buffer.size_bytes() - first, kPage),
          MADV_HUGEPAGE);
#endif
}

// All kernels share one binding, since each would be slow to compile. This says which is meant.
thread_local void (*current_kernel)(const Call&);

struct Handler {
  ffi::Error operator()(ffi::ThreadPool threads, ffi::RemainingArgs inputs,
                        ffi::RemainingRets outputs, ffi::Dictionary values) const try {
    Team::Pool pool{threads};
    Team team(&pool, std::max<int>(1, threads.num_threads()));
    const Call::Attributes attributes{values};
    Call call{{}, {}, attributes, team};
    for (size_t i = 0; i < inputs.size(); ++i)
      call.inputs.push_back(view(*inputs.get<ffi::AnyBuffer>(i)));
    for (size_t i = 0; i < outputs.size(); ++i) {
      const ffi::AnyBuffer output = **outputs.get<ffi::AnyBuffer>(i);
      advise_huge_pages(output);
      call.outputs.push_back(view(output));
    }
    current_kernel(call);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "out of memory for a kernel's workspace"};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
};

}  // namespace

XLA_FFI_Error* handle(void (*kernel)(const Call&), XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* const handler =
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs().To(Handler{})
          .release();
  current_kernel = kernel;
  return handler->Call(frame);
}

// Reads and writes nothing. XLA cannot know that, so it allocates the results, and runs this after
// whatever makes the operands.
KERNEL(nothing) { static_cast<void>(call); }

}  // namespace singax

EXPORT int singax_ffi_major() { return XLA_FFI_API_MAJOR; }
EXPORT int singax_ffi_minor() { return XLA_FFI_API_MINOR; }
EXPORT int singax_lanes() { return singax::kLanes; }

// The builds that this processor can run, best first. Only the portable build is safe to ask.
EXPORT const char* singax_instruction_sets() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")
               ? "avx512 avx2 portable"
               : "avx2 portable";
#endif
  return "portable";
}
