// Matrix products for layers with many rows and few columns. `products.py` compiles and calls this.
#include <torch/csrc/inductor/cpp_prefix.h>
#include <vector>

namespace {

using Vec = at::vec::Vectorized<float>;
constexpr int64_t LANES = Vec::size();
constexpr int64_t CHUNK = 64;  // rows of a sum that stay in the first cache
constexpr float ABOVE[] = {TANH_ABOVE}, BELOW[] = {TANH_BELOW};

// What becomes of a product before it is stored. All but ADD are in `FINISHES` of products.py.
enum Finish { NONE, TANH, RELU, TANH_BACKWARD, RELU_BACKWARD, ADD };

struct Matrix {
  const float* data;
  int64_t down, across;  // strides
};

// `saved` is laid out like `data`. It holds the activations of the forward pass.
struct Result {
  float* data;
  int64_t width;
  const float *bias, *saved;
  int64_t finish;
};

inline Vec fast_tanh(Vec x) {
  x = at::vec::clamp(x, Vec(-TANH_REACH), Vec(TANH_REACH));
  Vec square = x * x, above(ABOVE[0]), below(BELOW[0]);
  for (size_t i = 1; i < std::size(ABOVE); ++i) {
    above = at::vec::fmadd(above, square, Vec(ABOVE[i]));
    below = at::vec::fmadd(below, square, Vec(BELOW[i]));
  }
  return x * above / below;
}

inline void store(Vec x, const Result& out, int64_t at, int64_t count) {
  if (out.finish == TANH) {
    x = fast_tanh(x);
  } else if (out.finish == RELU) {
    x = at::vec::clamp_min(x, Vec(0));
  } else if (out.finish == ADD) {
    x = x + Vec::loadu(out.data + at, count);
  } else if (out.finish != NONE) {
    Vec y = Vec::loadu(out.saved + at, count);
    x = out.finish == TANH_BACKWARD ? x * (Vec(1) - y * y) : Vec::blendv(x, Vec(0), y <= Vec(0));
  }
  x.store(out.data + at, count);
}

// Some columns of `a @ b`, in tiles of ROWS by VECS vectors that stay in registers.
template <int ROWS, int VECS>
void panel(Matrix a, Matrix b, const Result out, int64_t rows, int64_t inner, int64_t column) {
  thread_local std::vector<Vec> room;
  room.resize(std::max<size_t>(room.size(), inner * VECS));
  Vec *packed = room.data(), start[VECS];
  int64_t counts[VECS];
  for (int v = 0; v < VECS; ++v) {
    int64_t first = column + v * LANES, count = std::min(LANES, out.width - first);
    counts[v] = count;
    start[v] = out.bias ? Vec::loadu(out.bias + first, count) : Vec(0);
    for (int64_t k = 0; k < inner; ++k) {
      const float* from = b.data + k * b.down + first * b.across;
      float gathered[LANES];
      for (int64_t i = 0; b.across != 1 && i < count; ++i) gathered[i] = from[i * b.across];
      packed[k * VECS + v] = Vec::loadu(b.across == 1 ? from : gathered, count);
    }
  }
  for (int64_t row = 0; row < rows; row += ROWS) {
    Vec sums[ROWS * VECS];
    const float* from[ROWS];  // a tile that reaches past the end repeats the last row
    for (int r = 0; r < ROWS; ++r) from[r] = a.data + std::min(row + r, rows - 1) * a.down;
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECS; ++i) sums[i] = start[i % VECS];
    for (int64_t k = 0; k < inner; ++k) {
#pragma GCC unroll 32
      for (int i = 0; i < ROWS * VECS; ++i) {
        Vec factor(from[i / VECS][k * a.across]);
        sums[i] = at::vec::fmadd(factor, packed[k * VECS + i % VECS], sums[i]);
      }
    }
    Vec tile[ROWS * VECS];  // unlike `sums`, it has an address, so the loop below can stay small
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECS; ++i) tile[i] = sums[i];
    for (int64_t r = 0; r < std::min<int64_t>(ROWS, rows - row); ++r)
      for (int v = 0; v < VECS; ++v)
        store(tile[r * VECS + v], out, (row + r) * out.width + column + v * LANES, counts[v]);
  }
}

// By the number of vectors in a row of the tile. AVX-512 has 32 registers, and AVX2 has 16.
#if defined(CPU_CAPABILITY_AVX512)
constexpr std::array PANELS{panel<8, 1>, panel<8, 2>, panel<6, 3>, panel<6, 4>};
#else
constexpr std::array PANELS{panel<8, 1>, panel<6, 2>};
#endif
constexpr int64_t PANEL = PANELS.size() * LANES;

void multiply(Matrix a, Matrix b, Result out, int64_t rows, int64_t inner) {
  for (int64_t column = 0; column < out.width; column += PANEL) {
    int64_t vectors = (std::min(PANEL, out.width - column) + LANES - 1) / LANES;
    PANELS[vectors - 1](a, b, out, rows, inner, column);
  }
}

// Adds `a.T @ b` to `out`, and the sums of a's columns to the row after it.
void add_gradients(
    const float* a, const float* b, float* out, int64_t rows, int64_t left, int64_t right) {
  for (int64_t row = 0; row < rows; row += CHUNK) {
    int64_t count = std::min(CHUNK, rows - row);
    const float* part = a + row * left;
    Result sum{out, right, nullptr, nullptr, ADD};
    multiply({part, 1, left}, {b + row * right, right, 1}, sum, left, count);
    for (int64_t column = 0; column < left; column += LANES) {
      int64_t lanes = std::min(LANES, left - column);
      Vec total(0);
      for (int64_t r = 0; r < count; ++r) total += Vec::loadu(part + r * left + column, lanes);
      store(total, sum, left * right + column, lanes);
    }
  }
}

}  // namespace

// Each run's rows are cut into parts, and threads share those. A thread gets the same rows in every
// layer, so they stay in its cache. With ADD, the result is the gradients of `add_gradients`.
extern "C" void kernel(
    const float* a, const float* b, uintptr_t bias, uintptr_t saved, float* out, int64_t runs,
    int64_t rows, int64_t left, int64_t right, int64_t threads, int64_t b_run, int64_t b_down,
    int64_t b_across, int64_t finish) {
  const int64_t parts = std::min((threads + runs - 1) / runs, rows / (2 * CHUNK) + 1);
  const int64_t size = left * (right + 1);
  std::vector<float> sums(finish == ADD ? runs * parts * size : 0);
  auto from = [](uintptr_t x, int64_t at) { return x ? (const float*)x + at : nullptr; };
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t job = 0; job < runs * parts; ++job) {
    int64_t run = job / parts, part = job % parts;
    int64_t first = rows * part / parts, count = rows * (part + 1) / parts - first;
    first += run * rows;
    if (finish == ADD) {
      add_gradients(a + first * left, b + first * right, &sums[job * size], count, left, right);
    } else {
      Result own{
          out + first * right, right, from(bias, run * right), from(saved, first * right), finish};
      multiply({a + first * left, left, 1}, {b + run * b_run, b_down, b_across}, own, count, left);
    }
  }
  for (int64_t job = 0; finish == ADD && job < runs * parts; ++job) {
    float *total = out + job / parts * size, *own = &sums[job * size];
    if (job % parts == 0) {
      std::copy_n(own, size, total);
    } else {
      std::transform(own, own + size, total, total, std::plus<float>());
    }
  }
}
