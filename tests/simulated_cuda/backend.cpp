// What torch asks of a CUDA back end in C++: a device guard, allocators, and tensors' creation and views.
// The memory is the host's, counted and capped. Kernels are in kernels.py.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

using namespace c10;

// counts.py reads and sets these.
extern "C" {
std::atomic<int64_t> simulated_live{0};
int64_t simulated_peak = 0, simulated_capacity = 0, simulated_index = 0, simulated_count = 0;
}

static Device current() { return Device(kCUDA, simulated_index); }

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return current(); }
  Device getDevice() const override { return current(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, d); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return simulated_count; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct HostMemory : Allocator {
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

struct DeviceAllocator final : HostMemory {
  struct Block {
    void* data;
    size_t size;
  };
  static constexpr size_t ALIGNMENT = 512;
  static constexpr size_t MAPPED = 1 << 17;  // Larger blocks cost nothing until touched, and a dry run touches none.

  DataPtr allocate(size_t size) override {
    if (!size) return DataPtr(nullptr, current());
    size = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    TORCH_CHECK_WITH(OutOfMemoryError, simulated_live + (int64_t)size <= simulated_capacity,
                     "CUDA out of memory. Tried to allocate ", size, " bytes with ", simulated_live.load(), " in use.");
    void* data = size >= MAPPED
                     ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                     : memset(aligned_alloc(ALIGNMENT, size), 0, size);
    TORCH_CHECK(data != MAP_FAILED, "mmap failed");
    simulated_peak = std::max<int64_t>(simulated_peak, simulated_live += size);
    return DataPtr(data, new Block{data, size}, &release, current());
  }

  static void release(void* context) {
    auto* block = (Block*)context;
    block->size >= MAPPED ? (void)munmap(block->data, block->size) : free(block->data);
    simulated_live -= block->size;
    delete block;
  }
};
static DeviceAllocator allocator;
static bool registered = (SetAllocator(kCUDA, &allocator), true);

// Ordinary memory that remembers having been asked for as pinned.
struct PinnedAllocator final : HostMemory {
  static inline std::mutex lock;
  static inline auto& blocks = *new std::set<const void*>;  // Never destroyed: tensors may outlive static objects.

  DataPtr allocate(size_t size) override {
    void* data = aligned_alloc(64, size / 64 * 64 + 64);
    std::lock_guard held(lock);
    blocks.insert(data);
    return DataPtr(data, data, &release, kCPU);
  }

  static void release(void* data) {
    std::lock_guard held(lock);
    blocks.erase(data);
    free(data);
  }

  static bool owns(const void* data) {
    std::lock_guard held(lock);
    return blocks.contains(data);
  }
};
static PinnedAllocator pinned;

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return simulated_count; }
  DeviceIndex getCurrentDevice() const override { return simulated_index; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

static const DispatchKeySet KEYS(DispatchKey::CUDA);

static at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device>,
                        std::optional<bool>, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, KEYS, dtype_or_default(dtype), format);
}

static at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                                std::optional<Layout>, std::optional<Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, dtype_or_default(dtype));
}

// The same bytes as a CPU tensor.
static at::Tensor on_host(const at::Tensor& tensor) {
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "A kernel reads a tensor whose storage was freed.");
  auto* owner = new Storage(tensor.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* context) { delete (Storage*)context; }, kCPU);
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data), nullptr, false);
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  return view;
}

static void resize_storage(Storage storage, int64_t size) {
  auto data = allocator.allocate(size);
  if (size && storage.nbytes()) memcpy(data.get(), storage.data(), std::min<size_t>(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

static const at::Tensor& resize(const at::Tensor& tensor, IntArrayRef size, std::optional<MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

TORCH_LIBRARY(simulated_cuda, library) {
  library.def("on_host", on_host);
  library.def("resize_storage", resize_storage);
}

TORCH_LIBRARY_IMPL(simulated_cuda, Conjugate, library) {
  library.impl("on_host", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}
