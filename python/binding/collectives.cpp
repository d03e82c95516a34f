// The collectives of shardwise.Communicator.
#include "python/binding/classes.hpp"

namespace shardwise::python {
namespace {

using MaybeArray = std::optional<Array>;
using Counts = std::vector<size_t>;
using MaybeCounts = std::optional<Counts>;
using Text = const std::string&;
using Comm = Communicator&;
using On = const AnyStream&;
using Scale = std::optional<double>;

// Returns the type in which an array is reduced. A Buffer counts some of those as bytes.
sw_dtype reduced_type(const Buffer& buffer) {
  if (buffer.stored_type && *buffer.stored_type <= SW_F8_E5M2) return *buffer.stored_type;
  fail(SW_ERROR_ARGUMENT, std::string(buffer.name) + " must be of float64, float32, float16, " +
                              "bfloat16, float8_e4m3fn, float8_e5m2, an integer type or bool");
}

// Calls `reduce(op, comm)` with the operation of a name and a scale.
template <class Reduce>
void with_op(Comm comm, Text name, Scale scale, const Reduce& reduce) {
  auto op = static_cast<sw_op>(
      choose(name, {"sum", "avg", "prod", "min", "max", "and", "or", "xor"}, "op"));
  require(!scale || op == SW_OP_SUM, "only a sum takes a scale");
  comm.call([&](sw_comm* raw) {
    if (!scale) return reduce(op, raw);
    sw_status status = sw_op_create_scaled_sum(raw, *scale, &op);
    if (status != SW_OK) return status;
    status = reduce(op, raw);
    std::ignore = sw_op_destroy(raw, op);
    return status;
  });
}

// Which of a collective's arrays hold a slice for each rank.
enum class Sliced : uint8_t { kNeither, kSend, kRecv, kBoth };

// The arrays of a collective, checked against each other.
struct Operands {
  Operands(const Communicator& comm, const MaybeArray& from, const MaybeArray& to, Sliced sliced,
           const AnyStream& any_stream)
      : work(comm.place, any_stream),
        recv(work.write(to, "recv")),
        send(from && to && from->is(*to) ? recv : work.read(from, "send")) {
    const size_t sends = sliced == Sliced::kSend || sliced == Sliced::kBoth ? comm.size : 1;
    const size_t recvs = sliced == Sliced::kRecv || sliced == Sliced::kBoth ? comm.size : 1;
    const Buffer& one = from ? send : recv;
    require(one.array.size() % (from ? sends : recvs) == 0,
            "the array does not divide evenly among the ranks");
    require(!from || !to || send.array.dtype() == recv.array.dtype(),
            "send and recv have different types");
    count = one.count / (from ? sends : recvs);
    dtype = one.dtype;
    recv.of(dtype, count * recvs);
  }

  // Calls `function(send, recv, count, dtype, extras..., comm, stream)`.
  template <class Function, class... Extras>
  void run(Communicator& comm, Function function, Extras... extras) const {
    comm.call_on(work, function, send.data, recv.data, count, dtype, extras...);
  }
  // Calls `function(send, recv, count, dtype, op, extras..., comm, stream)`.
  template <class Function, class... Extras>
  void reduce(Comm comm, Function function, Text how, Scale scale, Extras... extras) const {
    const sw_dtype type = reduced_type(send);
    const size_t values = bytes_of(dtype, count) / bytes_of(type, 1);
    with_op(comm, how, scale, [&](sw_op op, sw_comm* raw) {
      return function(send.data, recv.data, values, type, op, extras..., raw, work.stream());
    });
  }

  StreamUse work;
  Buffer recv;
  Buffer send;
  size_t count = 0;
  sw_dtype dtype = SW_U8;
};

// A collective that copies slices between all ranks.
template <auto kFunction, Sliced kSliced>
void copy_slices(Communicator& comm, const Array& send, const Array& recv,
                 const AnyStream& stream) {
  Operands(comm, send, recv, kSliced, stream).run(comm, kFunction);
}

// A collective that copies slices to or from the root. Only the root has the sliced array.
template <auto kFunction, Sliced kSliced, class Send, class Recv>
void copy_rooted(Communicator& comm, const Send& send, const Recv& recv, int root,
                 const AnyStream& stream) {
  Operands(comm, send, recv, kSliced, stream).run(comm, kFunction, root);
}

void all_reduce(Comm comm, const Array& send, const MaybeArray& recv, Text how, Scale scale,
                On stream) {
  Operands(comm, send, recv.value_or(send), Sliced::kNeither, stream)
      .reduce(comm, sw_all_reduce, how, scale);
}

void reduce(Comm comm, const Array& send, const MaybeArray& recv, Text how, Scale scale, int root,
            On stream) {
  const MaybeArray result = root == comm.rank ? recv.value_or(send) : MaybeArray();
  Operands(comm, send, result, Sliced::kNeither, stream).reduce(comm, sw_reduce, how, scale, root);
}

void reduce_scatter(Comm comm, const Array& send, const Array& recv, Text how, Scale scale,
                    On stream) {
  Operands(comm, send, recv, Sliced::kSend, stream).reduce(comm, sw_reduce_scatter, how, scale);
}

void broadcast(Comm comm, const Array& array, int root, On stream) {
  Operands(comm, array, array, Sliced::kNeither, stream).run(comm, sw_broadcast, root);
}

void wait_for_ranks(Comm comm, const std::optional<std::string>& name, On stream) {
  const StreamUse work(comm.place, stream);
  if (name) return comm.call_on(work, sw_barrier_named, c_text(name));
  comm.call_on(work, sw_barrier);
}

// Checks an array's count for each rank, and returns them in the units of its Buffer.
Counts counts_in(const Buffer& buffer, Counts counts, const Communicator& comm) {
  size_t left = buffer.array.size();
  bool fits = std::ssize(counts) == comm.size;
  for (size_t& count : counts) {
    fits = fits && count <= left;
    left -= count;
    if (fits && count > 0) count *= buffer.count / buffer.array.size();
  }
  if (fits && left == 0) return counts;
  fail(SW_ERROR_ARGUMENT, std::string("the counts of ") + buffer.name +
                              " must be one for each of " + std::to_string(comm.size) +
                              " ranks, and add up to its " + std::to_string(buffer.array.size()) +
                              " elements");
}

// The arrays of a collective with a count for each rank. Either may be absent.
struct UnevenOperands {
  UnevenOperands(const Communicator& comm, const MaybeArray& from, const MaybeArray& to, On stream)
      : work(comm.place, stream), send(work.read(from, "send")), recv(work.write(to, "recv")) {
    require(!from || !to || send.array.dtype() == recv.array.dtype(),
            "send and recv have different types");
  }

  StreamUse work;
  Buffer send;
  Buffer recv;
};

constexpr const size_t* kPacked = nullptr;

void all_to_all_v(Comm comm, const Array& from, const Array& to, const Counts& send_counts,
                  const Counts& recv_counts, On stream) {
  const auto [work, send, recv] = UnevenOperands(comm, from, to, stream);
  const Counts sent = counts_in(send, send_counts, comm);
  const Counts received = counts_in(recv, recv_counts, comm);
  comm.call_on(work, sw_all_to_all_v, send.data, sent.data(), kPacked, recv.data, received.data(),
               kPacked, send.dtype);
}

void all_gather_v(Comm comm, const Array& from, const Array& to, const Counts& given, On stream) {
  const auto [work, send, recv] = UnevenOperands(comm, from, to, stream);
  const Counts counts = counts_in(recv, given, comm);
  send.of(recv.dtype, counts[comm.rank]);
  comm.call_on(work, sw_all_gather_v, send.data, recv.data, counts.data(), kPacked, recv.dtype);
}

void reduce_scatter_v(Comm comm, const Array& from, const Array& to, const Counts& counts, Text how,
                      Scale scale, On stream) {
  const UnevenOperands arrays(comm, from, to, stream);
  const sw_dtype dtype = reduced_type(arrays.send);
  arrays.recv.of(arrays.send.dtype, counts_in(arrays.send, counts, comm)[comm.rank]);
  with_op(comm, how, scale, [&](sw_op op, sw_comm* raw) {
    return sw_reduce_scatter_v(arrays.send.data, counts.data(), kPacked, arrays.recv.data, dtype,
                               op, raw, arrays.work.stream());
  });
}

void gather_v(Comm comm, const Array& from, const MaybeArray& to, const MaybeCounts& given,
              int root, On stream) {
  require((to && given) || comm.rank != root, "the root needs a recv and its counts");
  const auto [work, send, recv] = UnevenOperands(comm, from, to, stream);
  const Counts counts = given && comm.rank == root ? counts_in(recv, *given, comm) : Counts();
  comm.call_on(work, sw_gather_v, send.data, send.count, recv.data, counts.data(), kPacked,
               send.dtype, root);
}

void scatter_v(Comm comm, const MaybeArray& from, const Array& to, const MaybeCounts& given,
               int root, On stream) {
  require((from && given) || comm.rank != root, "the root needs a send and its counts");
  const auto [work, send, recv] = UnevenOperands(comm, from, to, stream);
  const Counts counts = given && comm.rank == root ? counts_in(send, *given, comm) : Counts();
  comm.call_on(work, sw_scatter_v, send.data, counts.data(), kPacked, recv.data, recv.count,
               recv.dtype, root);
}

// Older releases of PyTorch export 8-bit floats only as bytes, and this gives them their type back.
Array view_bytes_as(Comm comm, const Array& bytes, Text name) {
  const auto buffer = std::make_shared<const Buffer>(bytes, "bytes", Access::kWrite);
  const sw_dtype dtype = to_dtype(name);
  require(bytes_of(dtype, 1) == 1, "dtype must have 8 bits");
  return view(buffer->on(comm.place).data, {buffer->of(SW_U8, buffer->count).count}, dtype,
              comm.place, buffer);
}

void bind_reductions(nb::class_<Communicator>& type) {
  const auto stream = "stream"_a = nb::none();
  const auto op = "op"_a = "sum";
  const auto scale = "scale"_a = nb::none();
  type.def("all_reduce", all_reduce, "send"_a, "recv"_a = nb::none(), nb::kw_only(), op, scale,
           stream, R"(
Combines an array over the ranks, and gives each rank the result. Every rank must call it.

Floats of 8 and 16 bits are combined in float32 and rounded once.

Args:
    send: This rank's values.
    recv: The array for the result, of the same size and type. By default it is `send`.
    op: "sum", "avg", "prod", "min" or "max", or for integers and bool "and", "or" or "xor".
    scale: A factor for a sum of floats, which is the same on every rank.
    stream: The stream that orders the work.)");
  type.def("reduce", reduce, "send"_a, "recv"_a = nb::none(), nb::kw_only(), op, scale,
           "root"_a = 0, stream, R"(
Combines an array over the ranks, and gives one rank the result. Every rank must call it.

Args:
    send: This rank's values.
    recv: On the root, the array for the result. By default the result replaces the root's `send`.
    op: "sum", "avg", "prod", "min" or "max", or for integers and bool "and", "or" or "xor".
    scale: A factor for a sum of floats, which is the same on every rank.
    root: The rank that gets the result.
    stream: The stream that orders the work.)");
  type.def("reduce_scatter", reduce_scatter, "send"_a, "recv"_a, nb::kw_only(), op, scale, stream,
           R"(
Combines an array over the ranks, and gives each a slice of the result. Every rank must call it.

Args:
    send: This rank's values, with a slice of equal size for each rank.
    recv: The array for this rank's slice of the result. It may be that slice of `send`.
    op: "sum", "avg", "prod", "min" or "max", or for integers and bool "and", "or" or "xor".
    scale: A factor for a sum of floats, which is the same on every rank.
    stream: The stream that orders the work.)");
  type.def("view_bytes_as", view_bytes_as, "array"_a, "dtype"_a, R"(
Gives an array of uint8 another type of 8 bits, so that it can be reduced as that type.

It is for frameworks that export 8-bit floats only as bytes. It needs no other rank.

Args:
    array: A writable array of uint8.
    dtype: The type's name, such as "float8_e4m3fn".

Returns:
    A flat view of the same memory.)");
}

void bind_copies(nb::class_<Communicator>& type) {
  const auto stream = "stream"_a = nb::none();
  const auto root = "root"_a = 0;
  type.def("all_gather", copy_slices<sw_all_gather, Sliced::kRecv>, "send"_a, "recv"_a,
           nb::kw_only(), stream, R"(
Gives each rank the arrays of all ranks, in the order of the ranks. Every rank must call it.

Args:
    send: This rank's values. They may be its slice of `recv`.
    recv: The array to fill, with a slice of the size of `send` for each rank.
    stream: The stream that orders the work.)");
  type.def("gather", copy_rooted<sw_gather, Sliced::kRecv, Array, MaybeArray>, "send"_a,
           "recv"_a = nb::none(), nb::kw_only(), root, stream, R"(
Gives one rank the arrays of all ranks, in the order of the ranks. Every rank must call it.

Args:
    send: This rank's values.
    recv: On the root, the array to fill, with a slice of the size of `send` for each rank.
    root: The rank that gets the values.
    stream: The stream that orders the work.)");
  type.def("scatter", copy_rooted<sw_scatter, Sliced::kSend, MaybeArray, Array>, "send"_a.none(),
           "recv"_a, nb::kw_only(), root, stream, R"(
Gives each rank its slice of one rank's array. Every rank must call it.

Args:
    send: On the root, the values, with a slice of equal size for each rank. Other ranks pass None.
    recv: The array for this rank's slice.
    root: The rank that has the values.
    stream: The stream that orders the work.)");
  type.def("broadcast", broadcast, "array"_a, nb::kw_only(), root, stream, R"(
Copies one rank's array to all ranks. Every rank must call it.

Args:
    array: The values on the root, and the array to fill on the other ranks.
    root: The rank that has the values.
    stream: The stream that orders the work.)");
  type.def("all_to_all", copy_slices<sw_all_to_all, Sliced::kBoth>, "send"_a, "recv"_a,
           nb::kw_only(), stream, R"(
Copies slice j of rank i's `send` to slice i of rank j's `recv`. Every rank must call it.

Args:
    send: This rank's values, with a slice of equal size for each rank.
    recv: The array to fill, of the same size and type. It may be `send`.
    stream: The stream that orders the work.)");
}

void bind_uneven(nb::class_<Communicator>& type) {
  const auto stream = "stream"_a = nb::none();
  const auto root = "root"_a = 0;
  const auto optional_counts = "counts"_a = nb::none();
  type.def("all_to_all_v", all_to_all_v, "send"_a, "recv"_a, "send_counts"_a, "recv_counts"_a,
           nb::kw_only(), stream, R"(
Copies a part of any size from each rank to each rank. Every rank must call it.

Args:
    send: The parts for the ranks, one after another.
    recv: The array for the parts from the ranks, one after another.
    send_counts: The number of elements for each rank.
    recv_counts: The number of elements from each rank.
    stream: The stream that orders the work.)");
  type.def("all_gather_v", all_gather_v, "send"_a, "recv"_a, "counts"_a, nb::kw_only(), stream, R"(
Gives each rank the arrays of all ranks, which may differ in size. Every rank must call it.

Args:
    send: This rank's values.
    recv: The array for the values of the ranks, one after another.
    counts: The number of elements from each rank. All ranks give the same counts.
    stream: The stream that orders the work.)");
  type.def("reduce_scatter_v", reduce_scatter_v, "send"_a, "recv"_a, "counts"_a, nb::kw_only(),
           "op"_a = "sum", "scale"_a = nb::none(), stream, R"(
Combines an array over the ranks, and gives each rank a part of any size. Every rank must call it.

Args:
    send: This rank's values, with the parts for the ranks one after another.
    recv: The array for this rank's part of the result.
    counts: The number of elements for each rank. All ranks give the same counts.
    op: "sum", "avg", "prod", "min" or "max", or for integers and bool "and", "or" or "xor".
    scale: A factor for a sum of floats, which is the same on every rank.
    stream: The stream that orders the work.)");
  type.def("gather_v", gather_v, "send"_a, "recv"_a = nb::none(), optional_counts, nb::kw_only(),
           root, stream, R"(
Gives one rank the arrays of all ranks, which may differ in size. Every rank must call it.

Args:
    send: This rank's values.
    recv: On the root, the array for the values of the ranks, one after another.
    counts: On the root, the number of elements from each rank.
    root: The rank that gets the values.
    stream: The stream that orders the work.)");
  type.def("scatter_v", scatter_v, "send"_a.none(), "recv"_a, optional_counts, nb::kw_only(), root,
           stream, R"(
Gives each rank a part of any size of one rank's array. Every rank must call it.

Args:
    send: On the root, the parts for the ranks, one after another. Other ranks pass None.
    recv: The array for this rank's part.
    counts: On the root, the number of elements for each rank.
    root: The rank that has the values.
    stream: The stream that orders the work.)");
}

}  // namespace

void bind_collectives(nb::class_<Communicator>& type) {
  bind_reductions(type);
  bind_copies(type);
  bind_uneven(type);
  type.def("barrier", wait_for_ranks, "name"_a = nb::none(), nb::kw_only(), "stream"_a = nb::none(),
           R"(
Waits until all ranks have reached this call. Every rank must call it.

Args:
    name: A label for this point of the program. Ranks that give different ones get an error.
    stream: The stream whose later work is held back.)");
}

}  // namespace shardwise::python
