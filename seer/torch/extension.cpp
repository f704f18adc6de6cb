// The kernels that stand before seer's Python code at PyTorch's dispatcher.
//
// They decide nothing. For each distinct call, kernels.py tells them how many of its repeats to
// hand straight to PyTorch, and which cuDNN plans run the others. That depends on the layer, so it is
// kept by the weight's source, which dispatch.py explains. Whatever is unusual, including every
// failure, goes to kernels.py too. extension.py builds this file, which needs no CUDA header.

#define AT_PER_OPERATOR_HEADERS

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_convolution_native.h>
#include <ATen/ops/convolution_backward_native.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

namespace {

using at::IntArrayRef;
using at::Tensor;

// One step of a rewrite's program. `StepDescription` in launcher.py has the same fields.
struct Step {
  enum : int64_t { kZero, kCopy, kConvolve, kKernel } kind;
  int64_t word_bytes, rank;
  // The target and the source, or the inner x, w and y: where each starts, in bytes, in one of the
  // layer's x, w and y and the workspace.
  int64_t buffers[3], offsets[3];
  int64_t sizes[8], strides[2][8];  // In words.
  void* kernel;
  unsigned grid[3], block[3];
  std::array<int, 18> numbers;  // What follows the pointers in the kernel's argument.
};

// A plan's call as a CUDA graph. `ReplayDescription` in launcher.py has the same fields.
struct Replay {
  std::array<void*, 5> addresses;  // Of x, w, y, the workspace and a fused bias.
  void* graph;
};

// One pass on a cuDNN plan or on seer's kernels.
// `LaunchDescription` in launcher.py has the same fields.
struct Launch {
  int (*create)(int, void**);
  int (*set)(void*, int, int, int64_t, const void*);
  int (*finalize)(void*);
  int (*destroy)(void*);
  int (*set_stream)(void*, void*);
  int (*execute)(void*, void*, void*);
  int (*current_stream)(int, void**);
  int (*capture_status)(void*, int*);  // Null unless the plan owns its kernels, or is replayed.
  int (*launch_graph)(void*, void*);
  int (*launch_kernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       void*, void**, void**);
  void* handle;
  pthread_mutex_t* mutex;
  void* plan;  // Null while Python enqueues the calls that have no graph, to capture them.
  int64_t workspace_bytes, transposed, channels_last, result_index;
  int64_t sizes[5], strides[5];  // Of the result.
  int64_t adds_bias, step_count;
  const Step* steps;  // Those of a rewrite, whose inner problem the plan runs.
  const Replay* replays;  // The mutex guards these three.
  int64_t replay_count;
  mutable int64_t replayed_calls;
};

// What Python last said about a call.
struct Entry {
  int64_t skips = 0;      // How many more repeats go straight to PyTorch.
  int64_t signature = 0;  // The number under which to ask for its launches, or 0 for none.
};

constexpr size_t kMaxEntries = 1 << 16, kMaxGraphRuns = 1 << 14;
constexpr uintptr_t kAlignment = 16;
constexpr int64_t kAskInFull = -1;
constexpr int kMaxWeightOperators = 8;

// What Python last said about one layer's call.
struct Answer {
  int64_t addresses[2] = {kAskInFull, kAskInFull};  // Of a `Launch`, or 0 for PyTorch.
  int64_t repeats = 0;                              // For how many more calls that holds.
};

// The signature, and the addresses of the parameter and of its storage. A weak reference would be
// exact, but `torch.utils.swap_tensors` refuses a tensor that has one.
using Layer = std::tuple<int64_t, const void*, const void*>;

// An autograd node, by the thread that created it and its sequence number.
using NodeId = std::pair<uint64_t, uint64_t>;

// These are never freed, since other threads may still convolve while the process ends.
auto& table = *new std::unordered_map<std::string, Entry>;
auto& answers = *new std::map<Layer, Answer>;
auto& graph_sources = *new std::map<NodeId, Tensor>;  // For the latest runs of compiled graphs.
auto& graph_runs = *new std::deque<NodeId>;           // Its keys, the oldest first.
auto& table_mutex = *new std::mutex;
int64_t times_forgotten = 0;
std::atomic<int64_t> answers_in_use = 0;
std::optional<torch::Library> library;

void append(std::string& key, IntArrayRef values) {
  key.push_back(static_cast<char>(values.size()));
  key.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int64_t));
}

void append(std::string& key, const Tensor& tensor) {
  if (!tensor.defined()) return key.push_back(-1);
  append(key, tensor.sizes());
  append(key, tensor.strides());
  key.push_back(static_cast<char>(tensor.scalar_type()));
  key.push_back(static_cast<char>(tensor.get_device()));
}

// `other` is the bias of a forward pass, or the gradient of a backward one. The result holds until
// this thread's next call.
const std::string& key_of(const Tensor& x, const Tensor& w, const Tensor& other,
                          std::initializer_list<IntArrayRef> lists) {
  thread_local std::string key;
  key.clear();
  for (const Tensor* tensor : {&x, &w, &other}) append(key, *tensor);
  for (IntArrayRef list : lists) append(key, list);
  return key;
}

// Return a call's entry, and use up one of its skips.
Entry take(const std::string& key) {
  std::lock_guard lock(table_mutex);
  auto found = table.find(key);
  if (found == table.end()) return {};
  return {found->second.skips--, found->second.signature};
}

void store(const std::string& key, Entry entry) {
  std::lock_guard lock(table_mutex);
  if (table.size() >= kMaxEntries) table.clear();
  table[key] = entry;
}

// `may_have_backward` in calls.py is the same, and explains it.
bool may_have_backward(const Tensor& x, const Tensor& w) {
  const auto& state = c10::AutogradState::get_tls_state();
  if (state.get_grad_mode()) return x.requires_grad() || w.requires_grad();
  return !state.get_fw_grad_mode() && !state.get_inference_mode();
}

std::optional<NodeId> running_node() {
  const auto node = torch::autograd::get_current_node();
  return node ? std::optional(NodeId(node->thread_id(), node->sequence_nr())) : std::nullopt;
}

// Return the node of the `autograd.Function` that a forward call is a part of, in either direction.
// A compiled graph is one such function, and creates no other node while it runs.
std::optional<NodeId> enclosing_node(bool may_have_backward) {
  if (c10::GradMode::is_enabled()) return std::nullopt;
  if (!may_have_backward) return running_node();
  return NodeId(at::RecordFunction::currentThreadId(), at::sequence_number::peek() - 1);
}

void store_graph_source(NodeId node, const Tensor& source) {
  decltype(graph_sources.extract(node)) oldest;  // Freeing it may take the GIL, so not under lock.
  std::lock_guard lock(table_mutex);
  if (graph_sources.try_emplace(node, source).second) graph_runs.push_back(node);
  if (graph_runs.size() <= kMaxGraphRuns) return;
  oldest = graph_sources.extract(graph_runs.front());
  graph_runs.pop_front();
}

c10::OperatorHandle python_function(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

torch::jit::Stack call(const c10::OperatorHandle& function, torch::jit::Stack stack) {
  function.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
  return stack;
}

// Return the source that Python has named for a compiled graph's run, or the parameter that autograd
// shows a weight to be cast or computed from, or else the weight.
Tensor source_of(const Tensor& w, std::optional<NodeId> node) {
  if (node) {
    std::lock_guard lock(table_mutex);
    if (auto found = graph_sources.find(*node); found != graph_sources.end()) return found->second;
  }
  if (!w.requires_grad()) return w;
  // Asking for a view's `grad_fn` can throw once it has been written to, even without gradients.
  const Tensor base = w.is_view() && w._base().requires_grad() ? Tensor(w._base()) : w;
  auto maker = base.grad_fn();
  if (!maker) return base;
  for (int i = 0; maker && i < kMaxWeightOperators; ++i) {
    if (auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(maker.get())) {
      return leaf->variable;
    }
    if (maker->next_edges().empty()) break;
    maker = decltype(maker)(maker->next_edge(0).function);
  }
  return w;
}

// The launches of one call, from Python or from its earlier answer for the same layer.
class Launches : public Answer {
 public:
  Launches(int64_t signature, const Tensor& w, const Tensor& source, std::optional<NodeId> node)
      : layer_(signature, source.unsafeGetTensorImpl(),
               source.has_storage() ? source.storage().unsafeGetStorageImpl() : nullptr) {
    static const auto function = python_function("seer::launches");
    thread_local bool has_cuda_context = false;  // Python makes sure of it.
    if (!signature) return;
    std::unique_lock lock(table_mutex);
    if (auto found = answers.find(layer_); found != answers.end() && has_cuda_context) {
      if (found->second.repeats-- > 0) {
        Answer::operator=(found->second);
        answers_in_use += is_remembered_ = true;
        return;
      }
      answers.erase(found);
    }
    const int64_t forgotten_before = times_forgotten;
    lock.unlock();
    auto answer = call(function, {signature, w, source});
    Answer::operator=({{answer[0].toInt(), answer[1].toInt()}, answer[2].toInt()});
    if (node && !answer[3].isNone()) store_graph_source(*node, answer[3].toTensor());
    has_cuda_context |= addresses[0] != kAskInFull;
    lock.lock();
    if (answers.size() >= kMaxEntries) answers.clear();
    if (repeats && times_forgotten == forgotten_before) answers[layer_] = *this;
  }
  Launches(const Launches&) = delete;
  ~Launches() { answers_in_use -= is_remembered_; }

  const Launch& operator[](int i) const { return *reinterpret_cast<const Launch*>(addresses[i]); }

  void forget() const {
    std::lock_guard lock(table_mutex);
    answers.erase(layer_);
  }

 private:
  Layer layer_;
  bool is_remembered_ = false;
};

using Pointers = std::array<void*, 4>;  // To x, w, y and a fused bias.

// The numbers are those of seer/cuda/backend.py, and the ids those of seer/cuda/engines.py.
bool execute(const Launch& launch, Pointers pointers, void* workspace, void* stream) {
  constexpr int kVariantPack = 16, kIds = 1000, kPointers = 1001, kWorkspace = 1003;
  constexpr int kInt64 = 3, kVoidPointer = 6;
  constexpr int64_t ids[] = {1, 2, 3, 4};
  const int64_t count = 3 + launch.adds_bias;
  if (launch.transposed) std::swap(pointers[0], pointers[2]);
  void* pack;
  if (launch.create(kVariantPack, &pack)) return false;
  bool failed = launch.set(pack, kIds, kInt64, count, ids) ||
                launch.set(pack, kPointers, kVoidPointer, count, pointers.data()) ||
                launch.set(pack, kWorkspace, kVoidPointer, 1, &workspace) || launch.finalize(pack);
  failed = failed || launch.set_stream(launch.handle, stream) ||
           launch.execute(launch.handle, launch.plan, pack);
  launch.destroy(pack);
  return !failed;
}

Tensor packed(const Tensor& tensor, const Launch& launch) {
  if (!launch.channels_last) return tensor.contiguous();
  using Format = c10::MemoryFormat;
  return tensor.contiguous(tensor.dim() == 4 ? Format::ChannelsLast : Format::ChannelsLast3d);
}

// Return whether a user's CUDA graph is capturing a call that Python must see. It keeps the plan
// alive for that graph, and runs it without a replay.
bool is_captured_by_user(const Launch& launch, void* stream) {
  int status = 0;
  return launch.capture_status && (launch.capture_status(stream, &status) || status);
}

// Return whether a call has run, or nothing if it has neither a graph nor a plan to run on.
std::optional<bool> replay_or_execute(const Launch& launch, const Pointers& pointers,
                                      void* workspace, void* stream) {
  const std::array addresses = {pointers[0], pointers[1], pointers[2], workspace, pointers[3]};
  for (const Replay& replay : c10::ArrayRef<Replay>(launch.replays, launch.replay_count)) {
    if (replay.addresses != addresses) continue;
    ++launch.replayed_calls;
    return !launch.launch_graph(replay.graph, stream);
  }
  if (!launch.plan) return std::nullopt;
  return execute(launch, pointers, workspace, stream);
}

bool convolve(const Launch& launch, const Pointers& pointers, void* workspace, void* stream) {
  // Only Python may wait for the handle: it lets go of the GIL, which the holder may need.
  if (!is_captured_by_user(launch, stream) && !pthread_mutex_trylock(launch.mutex)) {
    const std::optional<bool> has_run = replay_or_execute(launch, pointers, workspace, stream);
    pthread_mutex_unlock(launch.mutex);
    if (has_run) return *has_run;
  }
  static const auto enqueue = python_function("seer::enqueue");
  auto number = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
  std::vector<int64_t> addresses;
  for (void* pointer : {pointers[0], pointers[1], pointers[2], workspace}) {
    addresses.push_back(number(pointer));
  }
  if (launch.adds_bias) addresses.push_back(number(pointers[3]));
  return call(enqueue, {number(&launch), number(stream), addresses})[0].toBool();
}

// `DirectPlan.run` in seer/plans/direct_plans.py does the same in Python.
bool run_kernel(const Launch& launch, const Step& step, const Pointers& pointers, void* workspace,
                void* stream) {
  struct {
    Pointers pointers;
    void* workspace;
    decltype(Step::numbers) numbers;
  } job = {pointers, workspace, step.numbers};
  void* arguments[] = {&job};
  return !launch.launch_kernel(step.kernel, step.grid[0], step.grid[1], step.grid[2], step.block[0],
                               step.block[1], step.block[2], 0, stream, arguments, nullptr);
}

// seer/torch/rewriting/steps.py does the same in Python.
bool run_steps(const Launch& launch, const Pointers& pointers, void* workspace, void* stream,
               c10::Device device) {
  void* const buffers[] = {pointers[0], pointers[1], pointers[2], workspace};
  for (const Step& step : c10::ArrayRef<Step>(launch.steps, launch.step_count)) {
    auto start = [&](int i) -> void* {
      return static_cast<char*>(buffers[step.buffers[i]]) + step.offsets[i];
    };
    auto tensor = [&](int i) {
      constexpr at::ScalarType words[] = {at::kShort, at::kInt, at::kLong, at::kComplexDouble};
      const at::ScalarType word = words[__builtin_ctzll(step.word_bytes) - 1];
      return at::for_blob(start(i), IntArrayRef(step.sizes, step.rank))
          .strides(IntArrayRef(step.strides[i], step.rank))
          .options(at::TensorOptions(word).device(device))
          .target_device(device)
          .make_tensor();
    };
    if (step.kind == Step::kZero) {
      tensor(0).zero_();
    } else if (step.kind == Step::kCopy) {
      tensor(0).copy_(tensor(1));
    } else {
      const Pointers inner = {start(0), start(1), start(2), pointers[3]};
      if (step.kind == Step::kKernel ? !run_kernel(launch, step, inner, workspace, stream)
                                     : !convolve(launch, inner, workspace, stream)) {
        return false;
      }
    }
  }
  return true;
}

// Run a pass on its two operands, given in the order x, w, y. Return no tensor if that fails.
Tensor run(const Launch& launch, const Tensor& first, const Tensor& second,
           const Tensor& fused_bias = {}) {
  const Tensor a = packed(first, launch), b = packed(second, launch);
  // Asking for a mutable pointer would copy a tensor that is copy-on-write.
  void* a_data = const_cast<void*>(a.const_data_ptr());
  void* b_data = const_cast<void*>(b.const_data_ptr());
  void* bias_data = launch.adds_bias ? const_cast<void*>(fused_bias.const_data_ptr()) : nullptr;
  c10::Allocator* allocator = a.storage().allocator();
  auto bits = reinterpret_cast<uintptr_t>(a_data) | reinterpret_cast<uintptr_t>(b_data) |
              reinterpret_cast<uintptr_t>(bias_data);
  void* stream;
  if (bits % kAlignment || !allocator || launch.current_stream(a.get_device(), &stream)) return {};

  c10::DeviceGuard guard(a.device());
  Tensor result;
  c10::DataPtr workspace;
  try {
    size_t rank = a.dim();
    result = at::detail::empty_strided_generic(
        {launch.sizes, rank}, {launch.strides, rank}, allocator,
        c10::DispatchKeySet(a.options().computeDispatchKey()), a.scalar_type());
    if (launch.workspace_bytes) workspace = allocator->allocate(launch.workspace_bytes);
  } catch (const c10::OutOfMemoryError&) {
    return {};
  }
  Pointers pointers = {a_data, b_data, result.data_ptr(), bias_data};
  std::rotate(pointers.begin() + launch.result_index, pointers.begin() + 2, pointers.begin() + 3);
  bool has_run = launch.steps ? run_steps(launch, pointers, workspace.get(), stream, a.device())
                              : convolve(launch, pointers, workspace.get(), stream);
  return has_run ? result : Tensor();
}

Tensor tensor_or_none(const c10::IValue& value) {
  return value.isNone() ? Tensor() : value.toTensor();
}

Tensor forward(const Tensor& x, const Tensor& w, const std::optional<Tensor>& optional_bias,
               IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
               IntArrayRef output_padding, int64_t groups, bool benchmark, bool deterministic,
               bool cudnn_enabled, bool allow_tf32) {
  const Tensor bias = optional_bias.value_or(Tensor());
  const bool has_backward = may_have_backward(x, w);
  const int64_t numbers[] = {transposed,    groups,     deterministic,
                             cudnn_enabled, allow_tf32, has_backward};
  auto key = [&]() -> const std::string& {
    return key_of(x, w, bias, {stride, padding, dilation, output_padding, numbers});
  };
  auto in_pytorch = [&] {
    return at::native::_convolution(x, w, optional_bias, stride, padding, dilation, transposed,
                                    output_padding, groups, benchmark, deterministic,
                                    cudnn_enabled, allow_tf32);
  };
  const Entry known = take(key());
  if (known.skips > 0) return in_pytorch();

  const std::optional<NodeId> node = enclosing_node(has_backward);
  const Tensor source = source_of(w, node);
  const Launches launches(known.signature, w, source, node);
  if (!launches.addresses[0]) return in_pytorch();
  if (launches.addresses[0] != kAskInFull) {
    const bool is_fused = launches[0].adds_bias;
    if (Tensor y = run(launches[0], x, w, is_fused ? bias.contiguous() : Tensor()); y.defined()) {
      if (is_fused || !bias.defined()) return y;
      at::DimVector sizes(y.dim() - 1, 1);
      sizes[0] = -1;
      return y.add_(bias.view(sizes));
    }
  }
  launches.forget();
  static const auto function = python_function("seer::forward");
  auto answer = call(function, {source, x, w, optional_bias, stride, padding, dilation, transposed,
                                output_padding, groups, deterministic, cudnn_enabled, allow_tf32});
  store(key(), {answer[1].toInt(), answer[2].toInt()});
  return answer[0].isNone() ? in_pytorch() : answer[0].toTensor();
}

bool allows_tf32(const at::Context& context) {
#if __has_include(<torch/headeronly/version.h>)  // From PyTorch 2.10 on.
  return context.allowTF32CuDNN(at::Float32Op::CONV);
#else
  return context.allowTF32CuDNN("conv");
#endif
}

std::tuple<Tensor, Tensor, Tensor> backward(
    const Tensor& grad, const Tensor& x, const Tensor& w, at::OptionalIntArrayRef bias_sizes,
    IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
    IntArrayRef output_padding, int64_t groups, std::array<bool, 3> mask) {
  c10::DeviceGuard guard(grad.device());  // As in the kernel that this one replaces.
  const at::Context& context = at::globalContext();
  const bool deterministic = context.deterministicCuDNN() || context.deterministicAlgorithms();
  const int64_t numbers[] = {
      transposed, groups, mask[0], mask[1], deterministic, context.userEnabledCuDNN(),
      allows_tf32(context)};
  auto key = [&]() -> const std::string& {
    return key_of(x, w, grad, {stride, padding, dilation, output_padding, numbers});
  };
  auto in_pytorch = [&](const Tensor& gradient, std::array<bool, 3> wanted) {
    return at::native::convolution_backward(gradient, x, w, bias_sizes, stride, padding, dilation,
                                            transposed, output_padding, groups, wanted);
  };
  const Entry known = take(key());
  if (known.skips > 0) return in_pytorch(grad, mask);

  const Tensor source = source_of(w, running_node());
  const Launches launches(known.signature, w, source, std::nullopt);
  bool ask_in_full = launches.addresses[0] == kAskInFull;
  Tensor gradient = grad, results[2];
  for (int i : {0, 1}) {
    if (ask_in_full || !launches.addresses[i]) continue;
    gradient = packed(gradient, launches[i]);
    results[i] = run(launches[i], i ? x : w, gradient);
    ask_in_full = !results[i].defined();
  }
  if (ask_in_full) {
    launches.forget();
    static const auto function = python_function("seer::backward");
    auto answer = call(function, {source, gradient, x, w, stride, padding, dilation, transposed,
                                  output_padding, groups, mask[0], mask[1]});
    store(key(), {answer[2].toInt(), answer[3].toInt()});
    for (int i : {0, 1}) results[i] = tensor_or_none(answer[i]);
  }

  if (!results[0].defined() && !results[1].defined()) return in_pytorch(gradient, mask);
  for (int i : {0, 1}) mask[i] = mask[i] && !results[i].defined();
  Tensor rest[3];
  if (mask[0] || mask[1]) {
    std::tie(rest[0], rest[1], rest[2]) = in_pytorch(gradient, mask);
  } else if (mask[2]) {
    at::DimVector axes = {0};
    for (int64_t axis = 2; axis < gradient.dim(); ++axis) axes.push_back(axis);
    rest[2] = gradient.sum(IntArrayRef(axes));
  }
  return {mask[0] ? rest[0] : results[0], mask[1] ? rest[1] : results[1], rest[2]};
}

}  // namespace

// Register the kernels for a dispatch key, such as "CUDA". Return 0 on success.
extern "C" C10_EXPORT int seer_register(const char* key) try {
  // PyTorch warns whenever one of its kernels is replaced.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  c10::WarningUtils::WarningHandlerGuard guard(&silent);
  library.emplace(torch::Library::IMPL, "aten", c10::parseDispatchKey(key), __FILE__, __LINE__);
  library->impl("_convolution", TORCH_FN(forward));
  library->impl("convolution_backward", TORCH_FN(backward));
  return 0;
} catch (const std::exception&) {
  library.reset();
  return 1;
}

extern "C" C10_EXPORT void seer_unregister() { library.reset(); }

// Ask Python about each call again. Return how many calls still use one of its earlier answers.
extern "C" C10_EXPORT int seer_forget() {
  std::lock_guard lock(table_mutex);
  table.clear();
  answers.clear();
  ++times_forgotten;
  return answers_in_use;
}
