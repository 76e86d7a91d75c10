// A strict pretend GPU. It takes the "mps" slot, which is empty in a Linux build of torch.
// Its tensors are ordinary tensors whose memory is on the host. Each operator checks its
// arguments as a real GPU does, and then runs the CPU's kernel on the same memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace {
using at::Tensor;
using c10::IValue;
constexpr auto TYPE = c10::DeviceType::MPS;
constexpr auto KEY = c10::DispatchKey::MPS;
const c10::Device DEVICE(TYPE, 0);

bool has_mps_limits = true;
std::set<std::string> missing_on_mps;
// How often each operator has run, and how often it made the host wait.
std::map<std::string, std::pair<long, long>> counts;
at::Generator generator = at::detail::createCPUGenerator(1);
// Backward runs on a thread of its own.
std::mutex lock;

// What torch needs of any device.

struct Guard : c10::impl::NoOpDeviceGuardImpl<TYPE> {
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, DEVICE);
  }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(DEVICE); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex,
              const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct Hooks : at::MPSHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    return {data, data, c10::free_cpu, DEVICE};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} allocator;

// The same memory, seen from the host and from the device.

// A device's pointer to a host storage, which it keeps alive.
c10::DataPtr device_pointer(const c10::Storage& host) {
  auto release = [](void* kept) { delete static_cast<c10::Storage*>(kept); };
  return {host.mutable_data(), new c10::Storage(host), release, DEVICE};
}

Tensor laid_out_as(const Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  c10::InferenceMode mode(like.is_inference());
  auto keys = c10::DispatchKeySet(key);
  if (like._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
  made._set_conj(like.is_conj());
  made._set_neg(like.is_neg());
  return made;
}

// One call's (device, host) pairs. They keep views as views, and in-place results in place.
struct Aliases {
  std::vector<std::pair<c10::Storage, c10::Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;

  c10::Storage on_host(const c10::Storage& storage) {
    for (auto& [device, host] : storages) if (device.is_alias_of(storage)) return host;
    c10::DataPtr data(storage.mutable_data(), c10::Device(c10::kCPU));
    c10::Storage host({}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true);
    return storages.emplace_back(storage, host).second;
  }
  c10::Storage on_device(const c10::Storage& storage) {
    for (auto& [device, host] : storages) if (host.is_alias_of(storage)) return device;
    c10::Storage device({}, storage.nbytes(), device_pointer(storage), &allocator, true);
    return storages.emplace_back(device, storage).first;
  }
  Tensor on_host(const Tensor& tensor) {
    for (auto& [device, host] : tensors) if (device.is_same(tensor)) return host;
    auto host = laid_out_as(tensor, on_host(tensor.storage()), c10::DispatchKey::CPU);
    return tensors.emplace_back(tensor, host).second;
  }
  Tensor on_device(const Tensor& tensor) {
    for (auto& [device, host] : tensors) if (host.is_same(tensor)) return device;
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.has_storage(), "the pretend GPU has no sparse tensors");
    if (!tensor._is_zerotensor()) return laid_out_as(tensor, on_device(tensor.storage()), KEY);
    // Forward-mode differentiation's zeros have no memory.
    c10::Storage nothing({}, 0, c10::DataPtr(nullptr, DEVICE), &allocator, false);
    return laid_out_as(tensor, nothing, KEY);
  }
  // A kernel may have resized its outputs, or given them another storage.
  void follow_host() {
    for (auto& [device, host] : storages) {
      if (device.data() == host.data()) continue;
      device.set_data_ptr_noswap(device_pointer(host));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors) {
      auto* impl = device.unsafeGetTensorImpl();
      auto storage = on_device(host.storage());
      if (!storage.is_alias_of(device.storage())) impl->set_storage_keep_dtype(storage);
      if (device.sizes() != host.sizes() || device.strides() != host.strides() ||
          device.storage_offset() != host.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }
};

template <class F> IValue map_tensors(const IValue& value, F function) {
  if (value.isTensor())
    return value.toTensor().defined() ? IValue(function(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// What a real GPU refuses, and what makes it wait.

bool is_any(const c10::OperatorHandle& op, std::initializer_list<std::string> prefixes) {
  for (auto& prefix : prefixes) if (op.schema().name().starts_with("aten::" + prefix)) return true;
  return false;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool is_index(const c10::OperatorHandle& op, const c10::Argument& argument) {
  return argument.name() == "indices" && is_any(op, {"index", "_index_put"});
}

void check_host_argument(const c10::OperatorHandle& op, const c10::Argument& argument,
                         const Tensor& tensor) {
  const bool takes_scalars = op.hasTag(at::Tag::pointwise) || argument.name() == "lr" ||
      tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
      is_any(op, {"fill_", "masked_fill", "index_fill", "_index_put", "where", "floor_divide"});
  const bool is_scalar = takes_scalars && tensor.dim() == 0 && !is_written(argument);
  TORCH_CHECK(is_scalar || is_index(op, argument) || is_any(op, {"copy_", "_pack_padded"}),
      "Expected all tensors to be on the same device, but found at least two devices, mps:0 and ",
      tensor.device(), "! (argument ", argument.name(), " of ", op.schema().name(), ")");
}

void check_dtype(const Tensor& tensor) {
  TORCH_CHECK_TYPE(!has_mps_limits || tensor.scalar_type() != at::kDouble,
      "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.");
}

// As CUDA's check_fast_path_restrictions.
void check_fused_adam(c10::ArrayRef<IValue> arguments) {
  auto params = arguments[0].toTensorVector();
  for (auto& list : arguments.slice(1, 3)) {
    auto others = list.toTensorVector();
    for (size_t i = 0; i < params.size(); i++) {
      auto &param = params[i], &other = others[i];
      bool is_alike = param.dtype() == other.dtype() && other.is_non_overlapping_and_dense();
      for (int64_t dim = 0; dim < param.dim(); dim++)
        is_alike &= param.size(dim) == 1 || param.stride(dim) == other.stride(dim);
      TORCH_CHECK(is_alike,
          "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout");
    }
  }
}

// Whether the host needs the device's values, for the result or for its shape.
bool reads_values(const c10::OperatorHandle& op) {
  if (is_any(op, {"index"})) return false;  // Only a mask does, which `run` looks for.
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// While this lives, the CPU's kernels draw from the device's random stream.
struct DeviceRandomness {
  DeviceRandomness() { swap(); }
  ~DeviceRandomness() { swap(); }
  static void swap() {
    auto host = at::detail::getDefaultCPUGenerator();
    auto state = host.get_state();
    host.set_state(generator.get_state());
    generator.set_state(state);
  }
};

// The kernel of every operator.
void run(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const auto name = c10::toString(op.operator_name()).substr(std::strlen("aten::"));
  const size_t first = stack->size() - arguments.size();
  TORCH_CHECK_NOT_IMPLEMENTED(!has_mps_limits || !missing_on_mps.count(name),
      "The operator 'aten::", name, "' is not currently implemented for the MPS device.");
  if (is_any(op, {"_fused_adam"})) check_fused_adam(c10::ArrayRef(*stack).slice(first));
  const bool is_download = name == "copy_" && (*stack)[first].toTensor().is_cpu();
  const bool is_upload = name == "copy_" && (*stack)[first + 1].toTensor().is_cpu();
  if (is_download) check_dtype((*stack)[first].toTensor());  // The device does the cast.
  bool waits = is_download || reads_values(op);

  Aliases aliases;
  for (size_t i = 0; i < arguments.size(); i++) {
    IValue& value = (*stack)[first + i];
    TORCH_CHECK(!value.isGenerator(), "Expected a 'mps' device type for generator but found 'cpu'");
    if (value.isDevice() && value.toDevice().type() == TYPE) value = c10::Device(c10::kCPU);
    if (value.isStorage()) value = aliases.on_host(value.toStorage());
    value = map_tensors(value, [&](const Tensor& tensor) {
      if (tensor.device().type() != TYPE) {
        check_host_argument(op, arguments[i], tensor);
        return tensor;
      }
      waits |= is_index(op, arguments[i]) && tensor.scalar_type() == at::kBool;
      return aliases.on_host(tensor);
    });
  }

  std::lock_guard held(lock);
  counts[is_upload ? "upload" : name].first++;
  counts[name].second += waits;
  std::optional<DeviceRandomness> randomness;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace();
  at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  aliases.follow_host();
  for (size_t i = first; i < stack->size() && !is_download; i++) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& tensor) {
      check_dtype(tensor);
      return aliases.on_device(tensor);
    });
  }
}

bool needs_kernel(const c10::OperatorHandle& op) {
  const auto& name = op.schema().name();
  if (!name.starts_with("aten::") || op.hasKernelForDispatchKey(KEY)) return false;
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) return false;
  // These three choose their backend themselves.
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || name == "aten::copy_" ||
      name == "aten::convolution" || name == "aten::convolution_backward";
}
}  // namespace

extern "C" {
void install() {
  static c10::impl::DeviceGuardImplRegistrar guard(TYPE, new Guard);
  // Autograd takes its streams from the one accelerator that torch says it was built for. Torch
  // has made its hooks already, and they hold no data, so they are replaced where they stand.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) at::CUDAHooksInterface;
  new (const_cast<at::MPSHooksInterface*>(&at::detail::getMPSHooks())) Hooks;
  c10::SetAllocator(TYPE, &allocator);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", KEY, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (op && op->hasSchema() && needs_kernel(*op))
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run>());
  }
}

void set_mps_limits(bool is_on) { has_mps_limits = is_on; }

void add_missing_operator(const char* name) { missing_on_mps.insert(name); }

// A line for each operator: its name, its calls and its waits.
const char* count_table() {
  static std::string text;
  text.clear();
  for (auto& [name, count] : counts)
    text += c10::str(name, " ", count.first, " ", count.second, "\n");
  return text.c_str();
}

void get_rng_state(void* bytes) {
  auto state = generator.get_state();
  std::memcpy(bytes, state.data_ptr(), state.numel());
}

void set_rng_state(const void* bytes) {
  auto state = generator.get_state();
  std::memcpy(state.data_ptr(), bytes, state.numel());
  generator.set_state(state);
}
}
