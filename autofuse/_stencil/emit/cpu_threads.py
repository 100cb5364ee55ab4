"""The C++ that divides a kernel's blocks among OpenMP's threads, as long as that saves time.

If another program holds a core, the team waits a whole time slice for its last thread, which can
take a hundred times as long as the kernel's work. A race would then pick whichever candidate
happened to wait least. So each kernel times itself, and uses one thread while threads lose time.
"""

PRELUDE = """\
// Torch's own OpenMP runtime. runtime/cpu.py fills this in when it loads the library.
struct OpenMP {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int (*thread_number)(), (*team_size)();
  double (*seconds)();
};
extern "C" { __attribute__((weak)) OpenMP autofuse_openmp; }

// `balance` is the seconds that threading has saved this kernel. If threading lost time, the kernel
// runs single-threaded for `penalty` times that loss. The penalty doubles with each loss, and is
// reset once the balance reaches MOST_SAVINGS. Each retry starts at ADVANCE, to allow for waking
// the threads.
constexpr float ADVANCE = 0.002f, MOST_SAVINGS = 0.02f, MOST_DEBT = 0.02f, MOST_PENALTY = 32;
struct alignas(8) Account { float balance = ADVANCE, penalty = 1; };

INLINE Account settled(Account account, float gain) {
  const float balance = account.balance + gain, penalty = account.penalty;
  if (balance >= MOST_SAVINGS) return {MOST_SAVINGS, 1};
  if (balance >= 0) return {balance, penalty};
  const float debt = ADVANCE - balance < MOST_DEBT ? ADVANCE - balance : MOST_DEBT;
  return {-debt * penalty, penalty < MOST_PENALTY ? 2 * penalty : penalty};
}

template <class Blocks> static void share_out(Index threads, Index count, Blocks blocks) {
  if (threads < 2) return blocks(0, count);
  static Account kept;  // one for each kernel, which several callers may run at once
  Account account;
  __atomic_load(&kept, &account, __ATOMIC_RELAXED);
  const OpenMP omp = autofuse_openmp;
  const double start = omp.seconds();
  if (account.balance < 0) {
    blocks(0, count);
    const float balance = account.balance + (omp.seconds() - start);
    account.balance = balance < 0 ? balance : ADVANCE;
  } else {
    const auto spent = (double(*)[8])__builtin_alloca(64 * threads);  // a cache line each
    Index present;
    auto body = [&] {
      const Index thread = omp.thread_number(), team = omp.team_size();
      const double begun = omp.seconds();
      blocks(count * thread / team, count * (thread + 1) / team);
      spent[thread][0] = omp.seconds() - begun;
      if (thread == 0) present = team;
    };
    omp.parallel([](void* data) { (*(decltype(body)*)data)(); }, &body, threads, 0);
    double gain = start - omp.seconds();
    for (Index thread = 0; thread < present; ++thread) gain += spent[thread][0];
    account = settled(account, gain);
  }
  __atomic_store(&kept, &account, __ATOMIC_RELAXED);
}
"""
